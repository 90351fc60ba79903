# The ringfeed daemon. From the repository's root:
#
#     docker build -f docker/Dockerfile -t ringfeed .

# Any image with Python 3.11 or newer, its venv module, and useradd.
ARG BASE_IMAGE=python:3.13-slim

FROM ${BASE_IMAGE} AS build
# The extras to install, such as "metrics,images,parquet".
ARG EXTRAS=metrics
RUN python3 -m venv /opt/ringfeed
COPY . /source
RUN /opt/ringfeed/bin/pip install --no-cache-dir "/source[${EXTRAS}]"

FROM ${BASE_IMAGE}
# A new volume takes its owner and mode from /run/ringfeed: the group may reach the sockets, and no one else.
RUN groupadd --gid 10001 ringfeed \
    && useradd --uid 10001 --gid 10001 --no-create-home --shell /usr/sbin/nologin ringfeed \
    && install -d -o 10001 -g 10001 -m 0710 /run/ringfeed
COPY --from=build /opt/ringfeed /opt/ringfeed
ENV PATH=/opt/ringfeed/bin:$PATH \
    RINGFEED_ADDRESS=/run/ringfeed
USER 10001:10001
HEALTHCHECK --interval=10s --timeout=10s --start-period=10m CMD ["ringfeed", "status"]
ENTRYPOINT ["ringfeed"]
CMD ["serve", "--config", "/etc/ringfeed/ringfeed.toml"]
