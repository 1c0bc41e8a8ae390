# Gitea's API as tools: read repositories, and read and write issues. See docs/how-to/bridge.md.
#
#   backends:
#     gitea: {bridge: gitea.yaml}
#
#   mtlsgw secrets set gitea-token          # scopes: read:repository, write:issue
#   mtlsgw secrets grant gitea-token gitea
#
# For each caller to act under their own account, write user-secret:gitea-token below; they then
# run `mtlsgw login gitea`. Replace http://localhost:3000 throughout if Gitea is elsewhere.
agent:
  name: gitea
  description: Repositories, files, issues and pull requests in Gitea.
  runtime: {trust_tier: 2, max_execution_time: 30s}

  exposes:
    - name: search_repositories
      access: read
      description: Find repositories by name, or list them all.
      parameters:
        query: &query {required: false, description: A keyword}
        page: &page {type: integer, default: 1, description: A page holds up to 20}

    - name: read_repository_file
      access: read
      description: Give the text of a file in a repository.
      parameters:
        <<: &repository
          owner: {description: The user or organisation that has the repository}
          repo: {description: The repository's name}
        path: {slashes: keep, description: "From the repository's root, such as docs/index.md"}
        ref: {required: false, description: "A branch, tag or commit, if not the default branch"}

    - name: list_issues
      access: read
      description: List a repository's issues, or its pull requests.
      parameters:
        <<: *repository
        type: {enum: [issues, pulls], default: issues}
        state: {enum: [open, closed, all], default: open}
        query: *query
        page: *page

    - name: get_issue
      access: read
      description: Give one issue or pull request.
      parameters: &issue
        <<: *repository
        number: {type: integer, description: "7 for #7"}

    - name: list_issue_comments
      access: read
      description: List the comments on an issue or pull request.
      parameters: *issue

    - name: create_issue
      access: write
      description: Open an issue.
      parameters:
        <<: *repository
        title: {description: One line}
        body: {required: false, description: Markdown}

    - name: comment_on_issue
      access: write
      description: Add a comment to an issue or pull request.
      parameters:
        <<: *issue
        body: {description: Markdown}

    - name: set_issue_state
      access: write
      description: Close or reopen an issue or pull request.
      parameters:
        <<: *issue
        state: {enum: [open, closed]}

  http_bridge:
    - tool_name: search_repositories
      url: http://localhost:3000/api/v1/repos/search?limit=20
      query_params: {query: q, page: page}
      headers: &token {Authorization: "token {{secret:gitea-token}}"}
      response_path: data

    - tool_name: read_repository_file
      url: "http://localhost:3000/api/v1/repos/{{owner}}/{{repo}}/raw/{{path}}"
      query_params: {ref: ref}
      headers: *token

    - tool_name: list_issues
      url: "http://localhost:3000/api/v1/repos/{{owner}}/{{repo}}/issues?limit=20"
      query_params: {type: type, state: state, query: q, page: page}
      headers: *token

    - tool_name: get_issue
      url: "http://localhost:3000/api/v1/repos/{{owner}}/{{repo}}/issues/{{number}}"
      headers: *token

    - tool_name: list_issue_comments
      url: "http://localhost:3000/api/v1/repos/{{owner}}/{{repo}}/issues/{{number}}/comments"
      headers: *token

    - tool_name: create_issue
      method: POST
      url: "http://localhost:3000/api/v1/repos/{{owner}}/{{repo}}/issues"
      headers: *token
      body_template: {title: "{{title}}", body: "{{body}}"}

    - tool_name: comment_on_issue
      method: POST
      url: "http://localhost:3000/api/v1/repos/{{owner}}/{{repo}}/issues/{{number}}/comments"
      headers: *token
      body_template: {body: "{{body}}"}

    - tool_name: set_issue_state
      method: PATCH
      url: "http://localhost:3000/api/v1/repos/{{owner}}/{{repo}}/issues/{{number}}"
      headers: *token
      body_template: {state: "{{state}}"}
