# Runs in the guest's root folder, on the build machine. Nothing installed here may start.
printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
chmod +x /usr/sbin/policy-rc.d
echo force-unsafe-io >/etc/dpkg/dpkg.cfg.d/quick
mkdir -p /etc/initramfs-tools/conf.d
echo MODULES=list >/etc/initramfs-tools/conf.d/small
printf '%s\n' virtio_pci virtio_blk virtio_net ext4 >/etc/initramfs-tools/modules

apt-get update
apt-get install --yes --no-install-recommends \
    systemd systemd-sysv udev dbus kmod procps iproute2 iptables openssh-server \
    initramfs-tools linux-image-cloud-amd64 linux-headers-cloud-amd64 make \
    containerd runc containernetworking-plugins slurmd slurmctld slurm-client munge
apt-get clean
rm /usr/sbin/policy-rc.d
