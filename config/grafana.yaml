# Grafana's HTTP API as tools. Only add_annotation changes anything. See docs/how-to/bridge.md.
#
#   backends:
#     grafana: {bridge: grafana.yaml}
#
#   mtlsgw secrets set grafana-token        # a service account's token
#   mtlsgw secrets grant grafana-token grafana
#
# Replace http://localhost:3000 throughout if Grafana is elsewhere.
agent:
  name: grafana
  description: Dashboards, data sources, alert rules and annotations from Grafana.
  runtime: {trust_tier: 2, max_execution_time: 30s}

  exposes:
    - name: search_dashboards
      access: read
      description: Find dashboards by title or tag. Each has a uid, for get_dashboard.
      parameters:
        query: {required: false, description: Part of the title}
        tags: &tags {type: array, items: string, required: false}
        limit: &limit {type: integer, default: 50}
        page: {type: integer, default: 1}

    - name: get_dashboard
      access: read
      description: Give a dashboard's panels, with their queries, and its variables.
      parameters:
        uid: {description: As search_dashboards gives it}

    - name: list_data_sources
      access: read
      description: List the data sources, with their types and uids.

    - name: list_alert_rules
      access: read
      description: List the alert rules that Grafana itself manages.

    - name: find_annotations
      access: read
      description: Find annotations, such as deployments and changes of an alert's state.
      parameters:
        start: &moment {type: integer, required: false, description: Unix milliseconds}
        end: *moment
        dashboard: &dashboard {required: false, description: A dashboard's uid}
        tags: *tags
        limit: *limit

    - name: add_annotation
      access: write
      description: Mark a moment or a period, on one dashboard or for the whole organisation.
      parameters:
        text: {description: What happened}
        start: *moment
        end: *moment
        dashboard: *dashboard
        tags: *tags

  http_bridge:
    - tool_name: search_dashboards
      url: http://localhost:3000/api/search?type=dash-db
      query_params: {query: query, tags: tag, limit: limit, page: page}
      headers: &token {Authorization: "Bearer {{secret:grafana-token}}"}

    - tool_name: get_dashboard
      url: "http://localhost:3000/api/dashboards/uid/{{uid}}"
      headers: *token
      response_path: dashboard

    - tool_name: list_data_sources
      url: http://localhost:3000/api/datasources
      headers: *token

    - tool_name: list_alert_rules
      url: http://localhost:3000/api/v1/provisioning/alert-rules
      headers: *token

    - tool_name: find_annotations
      url: http://localhost:3000/api/annotations
      query_params: {start: from, end: to, dashboard: dashboardUID, tags: tags, limit: limit}
      headers: *token

    - tool_name: add_annotation
      method: POST
      url: http://localhost:3000/api/annotations
      headers: *token
      body_template:
        text: "{{text}}"
        time: "{{start}}"
        timeEnd: "{{end}}"
        dashboardUID: "{{dashboard}}"
        tags: "{{tags}}"
