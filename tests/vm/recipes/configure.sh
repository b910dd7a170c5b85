# Runs in the guest's root folder, on the build machine, with its inputs in /build.
cd /build
kernel=$(ls /lib/modules)
echo 'obj-m := fake_nvidia.o' >Kbuild
make -C "/lib/modules/$kernel/build" M=/build modules
cp fake_nvidia.ko "/lib/modules/$kernel/"
depmod "$kernel"

# The guest has no network, so the documented pip lines find their packages here. The libraries
# are installed already, which would take minutes under emulation.
python3 -m venv /opt/imexd
/opt/imexd/bin/pip install --upgrade pip
/opt/imexd/bin/pip install -r requirements.lock
/opt/imexd/bin/pip download --dest /var/cache/wheels -r requirements.lock
/opt/imexd/bin/pip download --dest /var/cache/wheels pip hatchling
printf '[global]\nno-index = true\nfind-links = /var/cache/wheels\ndisable-pip-version-check = true\n' >/etc/pip.conf

install -D --mode 600 key.pub /root/.ssh/authorized_keys
echo 'UsePAM no' >/etc/ssh/sshd_config.d/quick.conf
: >/etc/resolv.conf
: >/etc/machine-id
rm -f /etc/hostname /var/lib/dbus/machine-id
printf '127.0.0.1 localhost\n10.77.0.11 node-1\n10.77.0.12 node-2\n' >/etc/hosts
echo net.ipv4.ip_forward=1 >/etc/sysctl.d/pods.conf

cat >/etc/systemd/system/address.service <<'END'
[Unit]
Before=network.target
[Service]
Type=oneshot
ExecStart=ip address add ${ADDRESS}/24 dev eth0
ExecStart=ip link set eth0 up
ExecStart=ip route add default via 10.77.0.1
[Install]
WantedBy=multi-user.target
END

# NVIDIA's package brings this unit, and the documented install turns it off.
cat >/lib/systemd/system/nvidia-imex.service <<'END'
[Service]
Type=forking
ExecStart=/usr/bin/nvidia-imex -c /etc/nvidia-imex/config.cfg
[Install]
WantedBy=multi-user.target
END

cat >/etc/containerd/config.toml <<'END'
version = 2
[timeouts]
"io.containerd.timeout.shim.cleanup" = "60s"
"io.containerd.timeout.shim.load" = "60s"
"io.containerd.timeout.shim.shutdown" = "60s"
"io.containerd.timeout.task.state" = "60s"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "10.77.0.1:5000/imexd:pause"
cni.bin_dir = "/usr/lib/cni"
registry.mirrors."10.77.0.1:5000".endpoint = ["http://10.77.0.1:5000"]
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
END

install kubelet /usr/local/bin/
mkdir -p /etc/kubernetes /etc/cni/net.d
cat >/etc/kubernetes/kubelet.yaml <<'END'
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
clusterDNS: [127.0.0.1]
runtimeRequestTimeout: 10m
localStorageCapacityIsolation: false
makeIPTablesUtilChains: false
END
cat >/etc/systemd/system/kubelet.service <<'END'
[Unit]
Requires=containerd.service
After=containerd.service
[Service]
ExecStart=kubelet --config /etc/kubernetes/kubelet.yaml --kubeconfig /etc/kubernetes/kubeconfig \
    --node-ip ${ADDRESS} --node-labels nvidia.com/gpu.present=true
END

systemctl enable address
systemctl disable containerd slurmd slurmctld munge
systemctl mask getty-static.service serial-getty@ttyS0.service timers.target
rm -r /build /usr/src/*
