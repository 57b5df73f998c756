# One image for the API, the workers and Flower. Build it from the repository's root:
#   docker build -f docker/Dockerfile -t cortex-worker --build-arg PIP_PACKAGES=mcp-server-git .
FROM python:3.15-slim-bookworm AS build
# Extra Python packages: MCP servers, and libraries that handlers import.
ARG PIP_PACKAGES=""
WORKDIR /source
COPY README.md constraints.txt pyproject.toml ./
COPY cortex_api cortex_api
COPY cortex_worker cortex_worker
# hadolint ignore=DL3013,SC2086
RUN python -m venv /opt/cortex \
    && /opt/cortex/bin/pip install --no-cache-dir -c constraints.txt ".[a2a,ag-ui,documents,otel,web]" $PIP_PACKAGES

FROM python:3.15-slim-bookworm
# Extra Debian packages that MCP servers need, such as "git nodejs npm".
ARG APT_PACKAGES=""
# hadolint ignore=DL3008,SC2086
RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap fonts-dejavu-core tini $APT_PACKAGES \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /tmp --no-create-home cortex \
    && install -d -o cortex /data
COPY --from=build /opt/cortex /opt/cortex
ENV PATH=/opt/cortex/bin:$PATH PYTHONDONTWRITEBYTECODE=1
# Mount or copy the directory that contains cortex.yaml and its handlers here.
WORKDIR /agent
USER 10001
EXPOSE 8080
# tini reaps the orphaned child processes of stdio MCP servers.
ENTRYPOINT ["tini", "--", "cortex"]
CMD ["--help"]
