/* What imexd sees of NVIDIA's kernel module: two dynamic majors and one capability file.
 * Like the real one it creates no device node, and an open device blocks its unload. */
#include <linux/fs.h>
#include <linux/module.h>
#include <linux/proc_fs.h>
#include <linux/seq_file.h>

#define MANAGEMENT_MINOR 4323
#define MINORS 8192

static bool swap; /* gives another guest other majors */
module_param(swap, bool, 0);

static const char *const names[] = {"nvidia-caps", "nvidia-caps-imex-channels"};
static const struct file_operations operations = {.owner = THIS_MODULE};
static int majors[2];

static int show_capability(struct seq_file *file, void *unused)
{
	seq_printf(file, "DeviceFileMinor: %d\nDeviceFileMode: 256\nDeviceFileModify: 1\n",
		   MANAGEMENT_MINOR);
	return 0;
}

static int __init load(void)
{
	for (int i = 0; i < 2; i++)
		majors[i ^ swap] = __register_chrdev(0, 0, MINORS, names[i ^ swap], &operations);
	proc_create_single("fabric-imex-mgmt", 0444,
			   proc_mkdir("capabilities", proc_mkdir("driver/nvidia", NULL)),
			   show_capability);
	return 0;
}

static void __exit unload(void)
{
	remove_proc_subtree("driver/nvidia", NULL);
	for (int i = 0; i < 2; i++)
		__unregister_chrdev(majors[i], 0, MINORS, names[i]);
}

module_init(load);
module_exit(unload);
MODULE_LICENSE("Proprietary");
