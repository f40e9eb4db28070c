# Pass this file after compose.yaml to serve from a GPU.
services:
  server:
    build:
      args: [DEVICE=cuda]
    image: stateserve:cuda
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
