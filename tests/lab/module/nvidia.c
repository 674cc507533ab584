/* A stand-in for nvidia.ko: its device numbers, its procfs files, and a slow init and exit. */
#include <linux/delay.h>
#include <linux/kernel_read_file.h>
#include <linux/proc_fs.h>
#include <linux/seq_file.h>
#include <linux/vmalloc.h>

#include "standin.h"

static char *procfs;
static unsigned int caps_major, init_ms, exit_ms;
static bool frontend;
module_param(procfs, charp, 0444);
MODULE_PARM_DESC(procfs, "file of NUL-terminated paths and contents; a directory ends in a slash");
module_param(caps_major, uint, 0444);
module_param(frontend, bool, 0444);
MODULE_PARM_DESC(frontend, "register major 195 as drivers before 545 do");
module_param(init_ms, uint, 0644);
module_param(exit_ms, uint, 0644);

bool nvidia_has_frontend(void) { return frontend; }
EXPORT_SYMBOL(nvidia_has_frontend);

static void *listing;

static int show(struct seq_file *file, void *unused)
{
	seq_puts(file, file->private);
	return 0;
}

static void withdraw_files(void)
{
	if (!listing)
		return;
	remove_proc_subtree("driver/nvidia", NULL);
	remove_proc_subtree("driver/nvidia-caps", NULL);
	vfree(listing);
	listing = NULL;
}

static int publish_files(void)
{
	char *path, *content, *end;
	ssize_t size;

	withdraw_files();
	size = kernel_read_file_from_path(procfs, 0, &listing, INT_MAX, NULL, READING_UNKNOWN);
	if (size < 0)
		return size;
	end = (char *)listing + size;
	for (path = listing; path < end; path = content + strlen(content) + 1) {
		content = path + strlen(path) + 1;
		if (content[-2] == '/') {
			content[-2] = '\0';
			proc_mkdir(path, NULL);
		} else {
			proc_create_single_data(path, 0444, NULL, show, content);
		}
	}
	return 0;
}

static int reread(const char *value, const struct kernel_param *param) { return publish_files(); }
module_param_call(reread, reread, NULL, NULL, 0200);

static struct minors {
	unsigned int major, first, count;
	const char *name;
} ranges[3];
static unsigned int range_count;

static int serve(unsigned int major, unsigned int first, unsigned int count, const char *name)
{
	int error = __register_chrdev(major, first, count, name, &holding_operations);

	if (!error)
		ranges[range_count++] = (struct minors){major, first, count, name};
	return error;
}

static void release_all(void)
{
	struct minors *range;

	withdraw_files();
	for (range = ranges; range < ranges + range_count; range++)
		__unregister_chrdev(range->major, range->first, range->count, range->name);
}

/* Reads the parameter again and again, so that writing 0 to it ends the wait. */
static void linger(unsigned int *ms)
{
	unsigned long start = jiffies;

	while (jiffies_to_msecs(jiffies - start) < READ_ONCE(*ms))
		msleep(20);
}

static int __init standin_init(void)
{
	int error;

	if (!procfs || !caps_major)
		return -EINVAL;
	if (frontend)
		error = serve(NVIDIA_MAJOR, 0, CONTROL_MINOR + 1, "nvidia-frontend");
	else
		error = serve(NVIDIA_MAJOR, 0, MODESET_MINOR, "nvidia") ?:
			serve(NVIDIA_MAJOR, CONTROL_MINOR, 1, "nvidiactl");
	error = error ?: serve(caps_major, 0, 8192, "nvidia-caps") ?: publish_files();
	if (error)
		release_all();
	else
		linger(&init_ms);
	return error;
}
module_init(standin_init);

static void __exit standin_exit(void)
{
	linger(&exit_ms);
	release_all();
}
module_exit(standin_exit);
