# Any image with Python 3.11 or later, its venv module, glibc, bash and CA certificates.
# It needs apt too, unless it has a C compiler and Python's headers.
ARG BASE_IMAGE=python:3.15-slim

FROM ${BASE_IMAGE} AS build
RUN python3 -m venv /opt/pannier
WORKDIR /src
COPY . .
RUN scripts/install_programs.sh dev
# The daemon is the only thing that is compiled here.
RUN PANNIER_COMPILE=1 PIP_CONSTRAINT=/src/constraints.txt PIP_BUILD_CONSTRAINT=/src/constraints.txt \
        /opt/pannier/bin/pip install --no-cache-dir --only-binary :all: ".[postgres,otel]" \
    && /opt/pannier/bin/pip uninstall --yes pip setuptools

FROM ${BASE_IMAGE}
LABEL org.opencontainers.image.title="Pannier" \
      org.opencontainers.image.description="A caching sidecar" \
      org.opencontainers.image.licenses="Apache-2.0"
COPY --from=build /opt/pannier /opt/pannier
# The root file system is read-only, so bytecode that the base lacks would be compiled at each start.
# A volume mounted at /run/pannier inherits its owner.
RUN python3 -m compileall -q -x '/(tests?|site-packages|lib2to3)/' \
        "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
    && install -d -o 65532 -g 65532 /run/pannier
ENV PATH=/opt/pannier/bin:/usr/local/bin:/usr/bin:/bin
# A number, because Kubernetes cannot check `runAsNonRoot` against a name.
USER 65532:65532
ENTRYPOINT ["pannier"]
CMD ["serve"]
