/* A stand-in for nvidia-drm.ko. */
#include "standin.h"

static int __init standin_init(void) { return nvidia_modeset_attach(); }
module_init(standin_init);

static void __exit standin_exit(void) {}
module_exit(standin_exit);
