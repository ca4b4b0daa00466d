# The gateway, with no engine in it. From the repository's root:
#   docker build -f deploy/Dockerfile -t thinkcap .
#   docker run -p 8484:8484 -e THINKCAP_UPSTREAM=http://vllm:8000 -e THINKCAP_API_KEY thinkcap
FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN python -m venv /opt/thinkcap && /opt/thinkcap/bin/pip install --no-cache-dir --constraint constraints.txt ".[otel]"

FROM python:3.12-slim
RUN useradd --uid 10001 --create-home thinkcap
COPY --from=build /opt/thinkcap /opt/thinkcap
USER 10001
ENV PATH=/opt/thinkcap/bin:$PATH THINKCAP_HOST=0.0.0.0 THINKCAP_PORT=8484
EXPOSE 8484
HEALTHCHECK --start-period=60s CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', os.environ['THINKCAP_PORT']); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["thinkcap", "serve"]
