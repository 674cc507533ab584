/* A stand-in for nvidia-uvm.ko. */
#include "standin.h"

static unsigned int major;
module_param(major, uint, 0444);

static int __init standin_init(void)
{
	nvidia_has_frontend();
	return major ? __register_chrdev(major, 0, 2, "nvidia-uvm", &holding_operations) : -EINVAL;
}
module_init(standin_init);

static void __exit standin_exit(void) { __unregister_chrdev(major, 0, 2, "nvidia-uvm"); }
module_exit(standin_exit);
