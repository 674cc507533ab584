/* What the stand-ins for NVIDIA's kernel modules share. */
#include <linux/fs.h>
#include <linux/module.h>

#define NVIDIA_MAJOR 195
#define MODESET_MINOR 254
#define CONTROL_MINOR 255

/* Using one of these is what makes a module depend on another. */
bool nvidia_has_frontend(void);
int nvidia_modeset_attach(void);

/* An open file holds the module that owns its operations. */
static const struct file_operations holding_operations __maybe_unused = {.owner = THIS_MODULE};

/* The lab writes the version over this before it loads the module. */
MODULE_VERSION("@VERSION-OF-THE-STAND-IN@");
MODULE_DESCRIPTION("A stand-in with no hardware, for gpuhook's tests");
MODULE_LICENSE("Dual MIT/GPL");
