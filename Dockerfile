# Debian 13's Mesa knows Strix Halo and RDNA 4; Debian 12's does not. docs/install.md says how to run the image.
FROM debian:13-slim AS base
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/pymoe
ENV PATH=/opt/pymoe/bin:$PATH

FROM base AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
    build-essential git glslc libssl-dev liburing-dev libvulkan-dev spirv-headers
COPY . /source
RUN pip install --no-cache-dir -C cmake.define.PYMOE_CHAT_PAGE=REQUIRED /source

FROM base
# libegl1 and libxext6 are for the driver that NVIDIA's container toolkit mounts.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libegl1 libgomp1 libvulkan1 libxext6 mesa-vulkan-drivers \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/pymoe /opt/pymoe
ENV XDG_CACHE_HOME=/cache NVIDIA_DRIVER_CAPABILITIES=compute,graphics,utility
VOLUME /cache
EXPOSE 9931
ENTRYPOINT ["pymoe", "serve", "--host", "0.0.0.0"]
