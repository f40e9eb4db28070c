# Run docker/make-key first. Every port is published on loopback only.
name: stateserve

x-hardened: &hardened
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  server:
    <<: *hardened
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: [TORCH_INDEX, EXTRAS]
    image: stateserve:cpu
    pull_policy: build
    entrypoint: [sh, -c, 'STATESERVE_API_KEY="$$(cat /run/secrets/api_key)" exec stateserve "$$@"', stateserve]
    command: [serve]
    environment:
      - STATESERVE_MODEL
      - STATESERVE_CACHE
      - STATESERVE_CACHE_OPTION
      - STATESERVE_CACHE_BUDGET
      - STATESERVE_DISK_CACHE
      - STATESERVE_DRAFTS
      - STATESERVE_REPLICAS
      - HF_TOKEN
    secrets: [api_key]
    init: true
    read_only: true
    tmpfs: ["/tmp:exec"]
    volumes: ["cache:/cache"]
    ports: ["127.0.0.1:8000:8000"]
    stop_grace_period: 35s  # longer than the default --drain-timeout of 25 s

  prometheus:
    <<: *hardened
    image: prom/prometheus:v3.5.0
    secrets: [api_key]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    <<: *hardened
    image: grafana/grafana:12.1.1
    environment:
      # Anyone who can reach the port has read access. There is no account, and so no default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/stateserve.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    volumes:
      - ./grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/datasources:/etc/grafana/provisioning/datasources:ro
    ports: ["127.0.0.1:3000:3000"]

secrets:
  api_key:
    file: secrets/api_key

volumes:
  cache:
  prometheus:
