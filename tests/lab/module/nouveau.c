/* A stand-in for nouveau.ko, which only has to be there. */
#include "standin.h"

static int __init standin_init(void) { return 0; }
module_init(standin_init);

static void __exit standin_exit(void) {}
module_exit(standin_exit);
