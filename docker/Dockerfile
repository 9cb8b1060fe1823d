# From the repository root:
#   docker build -f docker/Dockerfile --target cpu -t captioner:cpu .
#   docker build -f docker/Dockerfile --target cuda -t captioner:cuda .
# Both start from conda-forge, which has detectron2 built against the torch that it brings.

FROM mambaorg/micromamba:2.3.3 AS base
ENV PATH=/opt/conda/bin:$PATH HOME=/home/captioner USER=captioner

# Open to all, so that the image also runs under --user, as the owner of a mounted folder.
# The empty configuration keeps a Ray head from asking three clouds' metadata services.
USER 0
RUN install -d -m 1777 "$HOME" "$HOME/.cache" /data \
    && echo '{}' > "$HOME/ray_bootstrap_config.yaml"
# mambauser, by number, so that an orchestrator can see that it is not root.
USER 57439
# Even with usage reports off, a head posts one. Given no valid address, it cannot.
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=nowhere
WORKDIR /data
ENTRYPOINT ["captioner"]
CMD ["--help"]


FROM base AS cpu
# SPICE does not run on Java 15 or later.
RUN micromamba install --yes --name base \
        --channel conda-forge "detectron2=0.6=cpu*" openjdk=11 pip \
    && micromamba clean --all --yes
RUN --mount=target=/source pip install --no-cache-dir "/source[excel,heic,java,onnx,parquet,server,tensorboard]" \
    && python -c "import detectron2._C"


FROM base AS cuda
# No GPU is visible during a build, so the solver is told which CUDA the driver will offer.
RUN CONDA_OVERRIDE_CUDA=12.9 micromamba install --yes --name base \
        --channel conda-forge "detectron2=0.6=cuda129*" openjdk=11 pip \
    && micromamba clean --all --yes
RUN --mount=target=/source pip install --no-cache-dir "/source[excel,heic,java,onnx,parquet,server,tensorboard]" \
    && python -c "import detectron2._C, torch; assert torch.version.cuda"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
