# Build from the root of the checkout; docs/docker.md has the commands.
# The NVIDIA driver comes from the host, and nothing else of CUDA is needed.

FROM python:3.12-slim-bookworm AS base
# Anyone may write to these, so that `docker run --user "$(id -u):$(id -g)"` works too.
RUN useradd --uid 1000 --no-create-home --home-dir /home/gputensor --shell /bin/bash gputensor \
    && install -d -m 1777 /home/gputensor /workspace /cache/kernels /cache/models
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/home/gputensor \
    TRITON_CACHE_DIR=/cache/kernels \
    HF_HOME=/cache/models \
    PIP_NO_CACHE_DIR=1 \
    PYTHONUNBUFFERED=1
VOLUME ["/cache/kernels", "/cache/models"]
WORKDIR /workspace
CMD ["gputensor", "doctor"]


FROM base AS cpu
ARG EXTRAS=hub
RUN --mount=type=bind,target=/src bash /src/docker/install.sh /opt/venv "$EXTRAS"
USER 1000:1000


FROM base AS cuda
# 13 needs driver 580 or later, and adds an assembler that is safer for the H100.
ARG CUDA=12
ARG EXTRAS=hub
RUN --mount=type=bind,target=/src bash /src/docker/install.sh /opt/venv "cuda$CUDA${EXTRAS:+,$EXTRAS}"
# Naming the device makes a forgotten `--gpus all` an error, and not a slow run on the CPU.
ENV GPUTENSOR_DEVICE=cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility


FROM cuda AS jupyter
RUN --mount=type=bind,target=/src bash /src/docker/install.sh /opt/venv "" jupyterlab ipywidgets matplotlib
USER 1000:1000
EXPOSE 8888
# Inside the container it must listen on every address. Publish the port on 127.0.0.1 only.
CMD ["jupyter", "lab", "--ip=0.0.0.0", "--no-browser"]


# The last stage is the default target.
FROM cuda AS gpu
USER 1000:1000
