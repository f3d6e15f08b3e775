#!/bin/sh
# Runs in a chroot of the disk. It makes an ordinary Slurm site, which has not met `colo setup`.
# Both guests boot this one disk, and differ by host name.
set -eu
cd /srv/site
units=/etc/systemd/system

PIP_NO_INDEX=1 PIP_FIND_LINKS=/srv/site PIP_NO_CACHE_DIR=1 DIST=/srv/packages \
    sh package deb /srv/site/slurm_colo-*.whl
rm ./*.whl
# The emulator must run before the package is installed and after it is gone, so it has a copy.
dpkg-deb --extract /srv/packages/*.deb /srv/emulator
emulator=/srv/emulator/opt/slurm-colo

rm -f /etc/hostname /etc/resolv.conf
printf '127.0.0.1 localhost\n10.0.0.1 head\n10.0.0.2 gpu01\n' >/etc/hosts
echo 0123456789abcdef0123456789abcdef >/etc/machine-id
useradd --create-home alice
useradd --create-home bob

mkdir -p /root/.ssh
ssh-keygen -q -t ed25519 -N '' -f /root/.ssh/id_ed25519
cp /root/.ssh/id_ed25519.pub /root/.ssh/authorized_keys
echo "head,gpu01 $(cat /etc/ssh/ssh_host_ed25519_key.pub)" >/root/.ssh/known_hosts
printf 'KexAlgorithms curve25519-sha256\nConnectTimeout 600\n' >/root/.ssh/config # cheap to emulate
echo ssh >/etc/pdsh/rcmd_default

# The emulator stands where NVIDIA's driver would. It finds its node through two variables.
driver='COLO_EMULATOR=/run/emulator SLURMD_NODENAME=gpu01'
gcc -shared -fPIC -O2 -o /usr/local/lib/libnvidia-ml.so.1 \
    $emulator/lib/python3*/site-packages/slurm_colo/sandbox/emulator/nvml.c
apt-get -qq purge gcc libslurm-dev libc6-dev python3-venv >/dev/null
rm -rf /var/lib/apt/lists/*_*
ldconfig
cat >/usr/bin/nvidia-cuda-mps-control <<END
#!/bin/sh
$driver exec $emulator/bin/python -m slurm_colo.sandbox.emulator.mps_control "\$@"
END
chmod 755 /usr/bin/nvidia-cuda-mps-control
mkdir -p /etc/systemd/system.conf.d
printf '[Manager]\nDefaultEnvironment=%s\n' "$driver" >/etc/systemd/system.conf.d/driver.conf
printf 'SetEnv %s\nUsePAM no\n' "$driver" >/etc/ssh/sshd_config.d/site.conf
sed -i 's/^root:[^:]*:/root:*:/' /etc/shadow

echo 'SLURMD_OPTIONS="--conf-server head"' >/etc/default/slurmd
only_on() {
    mkdir -p "$units/$2.service.d"
    printf '[Unit]\nConditionPathExists=\nConditionHost=%s\n' "$1" >"$units/$2.service.d/host.conf"
}
only_on head slurmctld
only_on gpu01 slurmd
cp ./*.service $units
for unit in site-boot site-agent site-gpus; do
    ln -s "$units/$unit.service" $units/multi-user.target.wants/
done
for unit in getty.target serial-getty@.service apt-daily.timer apt-daily-upgrade.timer \
    dpkg-db-backup.timer fstrim.timer ldconfig.service e2scrub_reap.service \
    systemd-journal-catalog-update.service sshd-keygen.service; do
    ln -sf /dev/null "$units/$unit"
done
mkdir -p /etc/systemd/system-generators
for generator in /usr/lib/systemd/system-generators/*; do # they run at each daemon-reload
    ln -s /dev/null "/etc/systemd/system-generators/${generator##*/}"
done
