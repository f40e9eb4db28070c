global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: stateserve
    authorization:
      credentials_file: /run/secrets/api_key
    static_configs:
      - targets: ["server:8000"]
