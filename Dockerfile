# The gateway, without torch or vLLM: docker build -t warmline .
FROM python:3.13-slim-trixie AS build
RUN python3 -m pip install --no-cache-dir uv==0.14.0
WORKDIR /src
ENV UV_PROJECT_ENVIRONMENT=/opt/warmline UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
# The dependencies come first, so that a change to the source reuses their layer.
COPY pyproject.toml uv.lock ./
RUN uv sync --frozen --no-dev --group alone --no-install-project --python python3
COPY . .
RUN uv sync --frozen --no-dev --group alone --no-editable --python python3

FROM python:3.13-slim-trixie
# Group 0 can write too, for platforms that choose the user.
RUN useradd --uid 2000 --home-dir /data warmline && install -d -o 2000 -g 0 -m 770 /data
COPY --from=build /opt/warmline /opt/warmline
ENV PATH=/opt/warmline/bin:$PATH WARMLINE_HOST=0.0.0.0 WARMLINE_DATA_DIR=/data HF_HOME=/data/huggingface
USER 2000
EXPOSE 8000
ENTRYPOINT ["warmline"]
CMD ["gateway"]
