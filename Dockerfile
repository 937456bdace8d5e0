# torch's wheels bring CUDA's libraries, and the NVIDIA Container Toolkit mounts the driver.
FROM python:3.12-slim-bookworm

# Triton builds its launchers with a C compiler, and sglang-kernel links to libnuma.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libnuma1 \
    && rm -rf /var/lib/apt/lists/*

# fa3 is for Hopper. For other GPUs, build with --build-arg EXTRA=gpu.
ARG EXTRA=fa3
COPY . /src
RUN pip install --no-cache-dir "/src[$EXTRA]" && useradd --create-home --uid 1000 server

USER 1000
WORKDIR /home/server
EXPOSE 30000
ENTRYPOINT ["deepseek-det"]
