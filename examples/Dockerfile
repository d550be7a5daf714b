# dsx in one of NVIDIA's PyTorch containers. This file has not been run.
#
#   scripts/wheel --torch ""
#   docker build --file examples/Dockerfile --build-arg TAG=YY.MM-py3 --tag dsx dist
#   docker run --gpus all --ipc host --ulimit memlock=-1 dsx dsx doctor

# Any whose PyTorch is 2.11 or later.
ARG TAG
FROM nvcr.io/nvidia/pytorch:${TAG}

# Its PyTorch is a pre-release, which needs a runtime of its own.
RUN --mount=type=bind,target=/wheels \
    pip install --no-cache-dir /wheels/dsx_compiler-*.whl && dsx-build
