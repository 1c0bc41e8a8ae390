// Plays a script with the official Go client. See clients.py.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"log"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"
)

type route struct {
	Command       []string
	Env           map[string]string
	URL, Identity string
}

type job struct {
	Route   route
	Script  [][2]json.RawMessage
	Replies struct {
		Sampling    *mcp.CreateMessageResult
		Elicitation *mcp.ElicitResult
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func decode[T any](text []byte) *T {
	value := new(T)
	return must(value, json.Unmarshal(text, value))
}

func (r route) transport() mcp.Transport {
	if r.Command != nil {
		command := exec.Command(r.Command[0], r.Command[1:]...)
		command.Env = os.Environ()
		for name, value := range r.Env {
			command.Env = append(command.Env, name+"="+value)
		}
		return &mcp.CommandTransport{Command: command}
	}
	file := func(name string) string { return filepath.Join(r.Identity, name+".pem") }
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(must(os.ReadFile(file("ca"))))
	own := must(tls.LoadX509KeyPair(file("cert"), file("key")))
	config := &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{own}}
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: config, ForceAttemptHTTP2: true}}
	return &mcp.StreamableClientTransport{Endpoint: r.URL, HTTPClient: client}
}

func step[P, R any](send func(context.Context, *P) (R, error)) func([]byte) any {
	return func(params []byte) any {
		result, err := send(context.Background(), decode[P](params))
		if refusal := new(jsonrpc.Error); errors.As(err, &refusal) {
			return map[string]any{"error": map[string]any{"code": refusal.Code, "message": refusal.Message}}
		}
		return must(result, err)
	}
}

func main() {
	var todo job
	must(0, json.NewDecoder(os.Stdin).Decode(&todo))
	asked, answers := []any{}, []any{}
	client := mcp.NewClient(&mcp.Implementation{Name: "interop", Version: "1"}, &mcp.ClientOptions{
		Capabilities: decode[mcp.ClientCapabilities]([]byte(`{"sampling":{},"elicitation":{"form":{},"url":{}}}`)),
		CreateMessageHandler: func(_ context.Context, request *mcp.CreateMessageRequest) (*mcp.CreateMessageResult, error) {
			asked = append(asked, request.Params)
			return todo.Replies.Sampling, nil
		},
		ElicitationHandler: func(_ context.Context, request *mcp.ElicitRequest) (*mcp.ElicitResult, error) {
			asked = append(asked, request.Params)
			return todo.Replies.Elicitation, nil
		},
	})
	session := must(client.Connect(context.Background(), todo.Route.transport(), nil))
	steps := map[string]func([]byte) any{
		"tools/list":               step(session.ListTools),
		"tools/call":               step(session.CallTool),
		"prompts/list":             step(session.ListPrompts),
		"prompts/get":              step(session.GetPrompt),
		"completion/complete":      step(session.Complete),
		"resources/list":           step(session.ListResources),
		"resources/templates/list": step(session.ListResourceTemplates),
		"resources/read":           step(session.ReadResource),
	}
	for _, each := range todo.Script {
		answers = append(answers, steps[*decode[string](each[0])](each[1]))
	}
	version := session.InitializeResult().ProtocolVersion
	session.Close()
	must(0, json.NewEncoder(os.Stdout).Encode(map[string]any{"version": version, "answers": answers, "asked": asked}))
}
