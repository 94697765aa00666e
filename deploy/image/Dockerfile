# From the root of the checkout:
#   docker build -f deploy/image/Dockerfile -t keyhatch .
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/keyhatch \
 && /opt/keyhatch/bin/pip install --no-cache-dir --constraint constraints.txt ".[aws,otlp,postgres]" \
 && /opt/keyhatch/bin/pip uninstall --yes pip

FROM ${BASE}
# A new volume takes its owner and mode from the folder that it covers.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /var/lib/keyhatch --shell /usr/sbin/nologin keyhatch \
 && install -d -o keyhatch -g keyhatch -m 700 /var/lib/keyhatch /var/lib/keyhatch/broker /var/lib/keyhatch/proxy \
 && install -d -o keyhatch -g keyhatch -m 755 /run/keyhatch
COPY --from=build /opt/keyhatch /opt/keyhatch
ENV PATH=/opt/keyhatch/bin:$PATH KEYHATCH_STATE_DIR=/var/lib/keyhatch
# keyhatch.yaml and policy.yaml are found here.
WORKDIR /etc/keyhatch
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 8080 8081
ENTRYPOINT ["keyhatch"]
CMD ["up"]
