#!/bin/sh
# What udev, the network's manager and the GPU driver would do. They cost too much to emulate.
set -eu
modprobe -a virtio_pci virtio_net virtio_console
host=$(hostname)
ip address add "$(getent hosts "$host" | cut -d' ' -f1)/24" dev eth0
ip link set eth0 up
if [ "$host" = gpu01 ]; then
    # Opening one gives EPERM if the job's cgroup denies it, and otherwise ENXIO.
    mknod -m 666 /dev/nvidia0 c 195 0
    mknod -m 666 /dev/nvidia1 c 195 1
elif [ ! -e /etc/slurm/slurm.conf ]; then
    cp /srv/site/slurm/* /etc/slurm/
fi
