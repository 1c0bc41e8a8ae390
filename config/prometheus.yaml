# Prometheus's HTTP API as read-only tools. See docs/how-to/bridge.md.
#
#   backends:
#     prometheus: {bridge: prometheus.yaml}
#
# Replace http://localhost:9090 throughout if Prometheus is elsewhere.
agent:
  name: prometheus
  description: Metrics, scrape targets, rules and alerts from Prometheus.
  runtime: {trust_tier: 1, max_execution_time: 60s}

  exposes:
    - name: query_metrics
      access: read
      description: Evaluate a PromQL expression at one moment.
      parameters:
        query: &promql
          description: PromQL, such as sum by (job) (rate(http_requests_total[5m]))
        time: {required: false, description: RFC 3339 or Unix seconds. Now if left out.}

    - name: query_metrics_range
      access: read
      description: Evaluate a PromQL expression at even steps from one moment to another.
      parameters:
        query: *promql
        start: &moment {description: RFC 3339 or Unix seconds}
        end: *moment
        step: {default: 1m, description: "The time between points, such as 15s or 1h"}

    - name: list_label_values
      access: read
      description: List the values that a label has. Those of __name__ are the metrics' names.
      parameters:
        label: {default: __name__}
        selectors:
          type: array
          items: string
          required: false
          description: Only of series that match one of these, such as up{job="node"}

    - name: describe_metric
      access: read
      description: Give a metric's type, help text and unit.
      parameters:
        metric: {description: The metric's name}

    - name: list_targets
      access: read
      description: List what Prometheus scrapes, with each target's health and last error.

    - name: list_rules
      access: read
      description: List the alerting and recording rules, by group.
      parameters:
        type: {enum: [alert, record], required: false}

    - name: list_alerts
      access: read
      description: List the alerts that are pending or firing.

  http_bridge:
    # These two keep the whole reply, whose `warnings` say when a result is partial.
    - tool_name: query_metrics
      url: http://localhost:9090/api/v1/query
      query_params: {query: query, time: time}

    - tool_name: query_metrics_range
      url: http://localhost:9090/api/v1/query_range
      query_params: {query: query, start: start, end: end, step: step}

    - tool_name: list_label_values
      url: "http://localhost:9090/api/v1/label/{{label}}/values"
      query_params: {selectors: "match[]"}
      response_path: data

    - tool_name: describe_metric
      url: http://localhost:9090/api/v1/metadata
      query_params: {metric: metric}
      response_path: data

    - tool_name: list_targets
      url: http://localhost:9090/api/v1/targets?state=active
      response_path: data.activeTargets

    - tool_name: list_rules
      url: http://localhost:9090/api/v1/rules
      query_params: {type: type}
      response_path: data.groups

    - tool_name: list_alerts
      url: http://localhost:9090/api/v1/alerts
      response_path: data.alerts
