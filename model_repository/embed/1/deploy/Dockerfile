# From the repository's folder:
#   docker build -f embed/1/deploy/Dockerfile -t isotrope-embed:0f488267aed1f45e-v1 .
FROM nvcr.io/nvidia/tritonserver:26.07-py3
COPY embed/1/deploy/requirements.txt /opt/isotrope/requirements.txt
RUN PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir --no-deps \
    --ignore-installed -r /opt/isotrope/requirements.txt \
    && python3 -m pip install --no-cache-dir --no-deps \
    --target /usr/local/lib/python3.12/dist-packages/tokenizers_v1 tokenizers==1.0.1
COPY --chown=1000:1000 embed/1/deploy/liveness.py /opt/isotrope/liveness.py
COPY --chown=1000:1000 embed/1 /models/embed/1
COPY --chown=1000:1000 embed/1/config.pbtxt /models/embed/config.pbtxt
COPY --chown=1000:1000 embed/warmup /models/embed/warmup
ENV HOME=/tmp ORT_DISABLE_TELEMETRY=1 PYTHONDONTWRITEBYTECODE=1
ENV OMP_WAIT_POLICY=PASSIVE
USER 1000:1000
CMD ["/bin/sh", "-c", "chrt -b -p 0 $$; exec \"$@\"", "sh", "tritonserver", "--model-repository=/models", "--model-control-mode=none", "--disable-auto-complete-config", "--http-port=8000", "--grpc-port=8001", "--metrics-port=8002"]
