"""Which types of file system a private view may lay an overlay on.

Trying is not safe: GPFS accepts the mount, and then gives ESTALE or panics the kernel. So a type must be listed here.

The lists rest on the kernel's Documentation/filesystems/overlayfs.rst ("Upper and Lower"), on `ovl_dentry_weird` in
fs/overlayfs/util.c, and on Apptainer's internal/pkg/util/fs/overlay/overlay_linux.go. The kernel wants extended
attributes of an upper layer, which rules NFS out, takes another overlay as a lower one, and refuses those that compare
names in their own way, such as vfat. Apptainer takes NFS as a lower layer only, and refuses GPFS, Lustre, PanFS, DPC
and eCryptfs as either. It also takes FUSE as a lower layer, which we do not, since any driver may be behind that.
"""

from tuner._protection.kept import is_within

UPPER = frozenset({"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "tmpfs"})
LOWER = UPPER | {"overlay", "nfs", "nfs4"}

_SERVICES = frozenset(
    {"binfmt_misc", "bpf", "cgroup", "cgroup2", "debugfs", "devpts", "devtmpfs", "mqueue", "nfsd", "nsfs", "proc"}
    | {"rpc_pipefs", "sysfs", "tracefs", "fuse.gvfsd-fuse", "fuse.lxcfs", "fuse.portal", "fuse.snapfuse"}
)
_FIRMWARE = ("/boot", "/efi")


def is_the_systems(folder: str, filesystem: str) -> bool:
    """Whether no program would keep its files there. Most hosts have such mounts."""
    return filesystem in _SERVICES or any(is_within(folder, each) for each in _FIRMWARE)
