#!/bin/sh
# What the .deb and the .rpm do at install and removal. Neither ever starts or stops IMEX.
set -e
root=${DPKG_ROOT:-}
home=$root/opt/imexd
defaults=$root/etc/default/imexd

has_systemd() { [ -d "$root/run/systemd/system" ]; }
is_active() { has_systemd && systemctl --quiet is-active "$1"; }

first_install() {
    if ! grep -qs IMEXD_RESTART "$defaults"; then
        mkdir -p "$root/etc/default"
        [ -z "$(tail -c 1 "$defaults" 2>/dev/null)" ] || echo >>"$defaults"
        echo IMEXD_RESTART=when-idle >>"$defaults"
    fi
    [ ! -f "$home/pyvenv.cfg" ] || set_venv_aside
    is_active imexd.service || echo "imexd: nothing was started. Try: imexd observe --once"
}

# An install by pip is in the same folder, and its pyvenv.cfg would redirect our Python.
set_venv_aside() {
    old=$(mktemp -d "$home/old-venv.XXXXXX")
    for path in "$home"/pyvenv.cfg "$home"/lib "$home"/lib64 "$home"/include "$home"/bin/*; do
        case ${path#"$home"/} in
        bin/imexd | bin/python | bin/python3) ;;
        bin/python3.*) ln -sf python3 "$path" ;; # a running holder may start supervisors with it
        *) if [ -e "$path" ] || [ -L "$path" ]; then mv "$path" "$old"; fi ;;
        esac
    done
    echo "imexd: the earlier install by pip is now in $old, which you may delete."
}

# A reload replaces the supervisor with the code now installed. IMEX keeps running.
reload_units() {
    has_systemd || return 0
    systemctl daemon-reload || true
    for unit in imexd.service imexd-observe.service; do
        if is_active $unit && ! systemctl reload $unit; then
            echo "imexd: $unit still runs the old code. Fix: systemctl reload $unit" >&2
        fi
    done
}

before_removal() {
    if is_active imexd.service; then
        echo "imexd: not removed, because imexd.service runs IMEX here. Stopping it ends IMEX, and" \
            "kills every job that shares GPU memory with this node. Fix: drain the node, run" \
            "'systemctl disable --now imexd', and remove the package again." >&2
        exit 1
    fi
    if has_systemd; then
        systemctl --quiet disable imexd.service || true
        systemctl --quiet disable --now imexd-observe.service || true
    fi
    if grep -qs '^[^#]*/opt/imexd/' "$root/etc/slurm/slurm.conf"; then
        echo "imexd: slurm.conf still names imexd's hook. Slurm will drain this node at its next" \
            "job. Fix: remove those lines, and run 'scontrol reconfigure'." >&2
    fi
}

after_removal() {
    rm -f "$home"/bin/python3.*
    rmdir "$home/bin" "$home" 2>/dev/null || true
    ! has_systemd || systemctl daemon-reload || true
}
