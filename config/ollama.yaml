# Ollama's API as tools. A call to delete_model waits for approval. See docs/how-to/bridge.md.
#
#   backends:
#     ollama: {bridge: ollama.yaml}
#
# Replace http://localhost:11434 throughout if Ollama is elsewhere.
agent:
  name: ollama
  description: The language models that an Ollama server has, and text from them.
  runtime: {trust_tier: 3, max_execution_time: 4m}

  exposes:
    - name: list_models
      access: read
      description: List the models that are installed, with their sizes.

    - name: list_loaded_models
      access: read
      description: List the models that are in memory now.

    - name: describe_model
      access: read
      description: Give a model's family, size, template and capabilities.
      parameters:
        model: &model {description: As list_models names it}

    # A write, since it loads a model, which can push another out of memory.
    - name: generate_text
      access: write
      description: Have a model answer a prompt.
      parameters:
        model: *model
        prompt: {description: What to ask}
        system: {required: false, description: In place of the model's own system prompt}
        temperature: {type: number, required: false}
        max_tokens: {type: integer, default: 1024}

    - name: delete_model
      access: destructive
      description: Remove a model from the disk.
      parameters:
        model: *model

  http_bridge:
    - tool_name: list_models
      url: http://localhost:11434/api/tags
      response_path: models

    - tool_name: list_loaded_models
      url: http://localhost:11434/api/ps
      response_path: models

    - tool_name: describe_model
      method: POST
      url: http://localhost:11434/api/show
      body_template: {model: "{{model}}"}

    - tool_name: generate_text
      method: POST
      url: http://localhost:11434/api/generate
      body_template:
        model: "{{model}}"
        prompt: "{{prompt}}"
        system: "{{system}}"
        stream: false
        options: {temperature: "{{temperature}}", num_predict: "{{max_tokens}}"}
      response_path: response

    - tool_name: delete_model
      method: DELETE
      url: http://localhost:11434/api/delete
      body_template: {model: "{{model}}"}
