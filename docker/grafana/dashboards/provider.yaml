apiVersion: 1
providers:
  - name: stateserve
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
