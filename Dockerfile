# Any glibc image with Python 3.11+ and its venv module, for amd64 or arm64.
# NVIDIA's binaries are not in the image: they must match the node's driver, and are mounted.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS pip
RUN python3 -m venv /opt/imexd
ENV PATH=/opt/imexd/bin:$PATH PIP_NO_CACHE_DIR=1
# A current pip writes scripts that import less, which shortens every probe.
RUN pip install "pip>=26.3"

FROM pip AS libraries
COPY requirements.lock /src/
RUN pip install --require-hashes --only-binary :all: --no-compile -r /src/requirements.lock \
    && pip uninstall --yes pip setuptools \
    && python -m compileall -q -j 0 --invalidation-mode unchecked-hash /opt/imexd/lib

FROM pip AS program
COPY pyproject.toml README.md /src/
COPY imexd /src/imexd
RUN pip install --no-deps --no-compile --root /out /src \
    && python -m compileall -q -s /out -p / --invalidation-mode unchecked-hash /out

FROM ${BASE}
# Python's own images ship pip, and no bytecode for the standard library. With a read-only
# root, it would be compiled again at every start.
RUN if python3 -m pip --version 2>/dev/null; then \
        python3 -m pip uninstall --yes --break-system-packages pip setuptools wheel; \
    fi \
    && python3 -m compileall -q -j 0 -x '/(test|tests|lib2to3)/' \
        "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
COPY --from=libraries /opt/imexd /opt/imexd
# imexd is a layer of its own, so an upgrade that keeps the libraries pulls little.
COPY --from=program /out/opt/imexd /opt/imexd
ENV PATH=/opt/imexd/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
CMD ["imexd", "run"]
