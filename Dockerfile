FROM python:3.12-slim

RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap git nodejs \
    && rm -rf /var/lib/apt/lists/*

COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[all]" && rm -rf /source

RUN useradd --create-home --uid 10001 skillq && install --directory --owner skillq /files
USER skillq
WORKDIR /project
ENV SKILLQ_LOCAL=0
ENTRYPOINT ["skillq"]
