name: isotrope-embed
services:
  embed:
    image: isotrope-embed:0f488267aed1f45e-v1
    build:
      context: ../../..
      dockerfile: embed/1/deploy/Dockerfile
    ports:
    - 127.0.0.1:8000:8000
    - 127.0.0.1:8001:8001
    - 127.0.0.1:8002:8002
    shm_size: 4224m
    read_only: true
    tmpfs:
    - /tmp
    cap_drop:
    - ALL
    security_opt:
    - no-new-privileges:true
    restart: unless-stopped
    stop_grace_period: 40s
    healthcheck:
      test:
      - CMD
      - python3
      - /opt/isotrope/liveness.py
      - '8000'
      - '2'
      start_period: 10m
