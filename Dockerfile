# Any glibc image with Python 3.11+ and its venv module, for amd64 or arm64.
# NVIDIA's binaries are not in the image: they must match the node's driver, and are mounted.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
RUN python3 -m venv /opt/imexd
ENV PATH=/opt/imexd/bin:$PATH PIP_NO_CACHE_DIR=1
# A current pip writes scripts that import less, which shortens every probe.
RUN pip install "pip>=26.3"
COPY requirements.lock /src/
RUN pip install --require-hashes --only-binary :all: --no-compile -r /src/requirements.lock
COPY pyproject.toml README.md /src/
COPY imexd /src/imexd
RUN pip install --no-deps --no-compile /src \
    && pip uninstall --yes pip setuptools \
    && python -m compileall -q -j 0 --invalidation-mode unchecked-hash /opt/imexd/lib

FROM ${BASE}
# Python's own images ship pip, and no bytecode for the standard library. With a read-only
# root, it would be compiled again at every start.
RUN if python3 -m pip --version 2>/dev/null; then \
        python3 -m pip uninstall --yes --break-system-packages pip setuptools wheel; \
    fi \
    && python3 -m compileall -q -j 0 -x '/(test|tests|lib2to3)/' \
        "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
COPY --from=build /opt/imexd /opt/imexd
ENV PATH=/opt/imexd/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
CMD ["imexd", "run"]
