// Plays a script with the official Java client. See clients.py.

import io.modelcontextprotocol.client.McpClient;
import io.modelcontextprotocol.client.McpSyncClient;
import io.modelcontextprotocol.client.transport.HttpClientStreamableHttpTransport;
import io.modelcontextprotocol.client.transport.ServerParameters;
import io.modelcontextprotocol.client.transport.StdioClientTransport;
import io.modelcontextprotocol.json.McpJsonDefaults;
import io.modelcontextprotocol.json.McpJsonMapper;
import io.modelcontextprotocol.spec.McpClientTransport;
import io.modelcontextprotocol.spec.McpError;
import io.modelcontextprotocol.spec.McpSchema;
import java.net.URI;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.KeyFactory;
import java.security.KeyStore;
import java.security.cert.Certificate;
import java.security.cert.CertificateFactory;
import java.security.spec.PKCS8EncodedKeySpec;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Base64;
import java.util.List;
import java.util.Map;
import javax.net.ssl.KeyManagerFactory;
import javax.net.ssl.SSLContext;
import javax.net.ssl.TrustManagerFactory;

public class Client {
  public record Route(List<String> command, Map<String, String> env, String url, String identity) {}

  public record Job(Route route, List<List<Object>> script, Map<String, Object> replies) {}

  static final McpJsonMapper JSON = McpJsonDefaults.getMapper();
  static final Duration PATIENCE = Duration.ofSeconds(60);

  public static void main(String[] arguments) throws Exception {
    Job job = JSON.readValue(System.in.readAllBytes(), Job.class);
    List<Object> asked = new ArrayList<>(), answers = new ArrayList<>();
    McpSyncClient client = McpClient.sync(transport(job.route()))
        .requestTimeout(PATIENCE)
        .initializationTimeout(PATIENCE)
        .capabilities(McpSchema.ClientCapabilities.builder().sampling().elicitation(true, true).build())
        .sampling(request -> {
          asked.add(request);
          return JSON.convertValue(job.replies().get("sampling"), McpSchema.CreateMessageResult.class);
        })
        .elicitation(request -> {
          asked.add(request);
          return JSON.convertValue(job.replies().get("elicitation"), McpSchema.ElicitResult.class);
        })
        .urlElicitation(request -> {
          throw new IllegalStateException("No script visits a page.");
        })
        .build();
    String version = client.initialize().protocolVersion();
    for (List<Object> each : job.script()) {
      try {
        answers.add(step(client, (String) each.get(0), each.get(1)));
      } catch (McpError error) {
        var said = error.getJsonRpcError();
        answers.add(Map.of("error", Map.of("code", said.code(), "message", said.message())));
      }
    }
    client.closeGracefully();
    System.out.write(JSON.writeValueAsBytes(Map.of("version", version, "answers", answers, "asked", asked)));
    System.out.flush();
    System.exit(0);
  }

  static Object step(McpSyncClient client, String method, Object params) {
    return switch (method) {
      case "tools/list" -> client.listTools();
      case "tools/call" -> client.callTool(JSON.convertValue(params, McpSchema.CallToolRequest.class));
      case "prompts/list" -> client.listPrompts();
      case "prompts/get" -> client.getPrompt(JSON.convertValue(params, McpSchema.GetPromptRequest.class));
      case "completion/complete" ->
          client.completeCompletion(JSON.convertValue(params, McpSchema.CompleteRequest.class));
      case "resources/list" -> client.listResources();
      case "resources/templates/list" -> client.listResourceTemplates();
      case "resources/read" ->
          client.readResource(JSON.convertValue(params, McpSchema.ReadResourceRequest.class));
      default -> throw new IllegalArgumentException(method);
    };
  }

  static McpClientTransport transport(Route route) throws Exception {
    if (route.command() != null) {
      List<String> words = route.command();
      var server = ServerParameters.builder(words.get(0)).args(words.subList(1, words.size()));
      return new StdioClientTransport(server.env(route.env()).build(), JSON);
    }
    SSLContext tls = mutualTls(Path.of(route.identity()));
    URI url = URI.create(route.url());
    return HttpClientStreamableHttpTransport.builder(url.resolve("/").toString())
        .endpoint(url.getPath())
        .customizeClient(http -> http.sslContext(tls))
        .build();
  }

  static SSLContext mutualTls(Path identity) throws Exception {
    Certificate[] chain = certificates(identity.resolve("cert.pem"));
    String pem = Files.readString(identity.resolve("key.pem")).replaceAll("-----.*-----", "");
    var key = KeyFactory.getInstance(chain[0].getPublicKey().getAlgorithm())
        .generatePrivate(new PKCS8EncodedKeySpec(Base64.getMimeDecoder().decode(pem)));
    KeyStore store = KeyStore.getInstance("JKS");
    store.load(null, null);
    store.setKeyEntry("own", key, new char[0], chain);
    store.setCertificateEntry("ca", certificates(identity.resolve("ca.pem"))[0]);
    var keys = KeyManagerFactory.getInstance(KeyManagerFactory.getDefaultAlgorithm());
    keys.init(store, new char[0]);
    var trust = TrustManagerFactory.getInstance(TrustManagerFactory.getDefaultAlgorithm());
    trust.init(store);
    SSLContext context = SSLContext.getInstance("TLS");
    context.init(keys.getKeyManagers(), trust.getTrustManagers(), null);
    return context;
  }

  static Certificate[] certificates(Path file) throws Exception {
    try (var input = Files.newInputStream(file)) {
      return CertificateFactory.getInstance("X.509").generateCertificates(input).toArray(new Certificate[0]);
    }
  }
}
