/* A stand-in for nvidia-modeset.ko. */
#include "standin.h"

int nvidia_modeset_attach(void) { return 0; }
EXPORT_SYMBOL(nvidia_modeset_attach);

static int __init standin_init(void)
{
	if (nvidia_has_frontend())
		return 0;
	return __register_chrdev(NVIDIA_MAJOR, MODESET_MINOR, 1, "nvidia-modeset", &holding_operations);
}
module_init(standin_init);

static void __exit standin_exit(void)
{
	if (!nvidia_has_frontend())
		__unregister_chrdev(NVIDIA_MAJOR, MODESET_MINOR, 1, "nvidia-modeset");
}
module_exit(standin_exit);
