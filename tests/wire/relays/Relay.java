import com.google.protobuf.Message;
import com.google.rpc.ErrorInfo;
import io.embank.v1.EmbeddingsGrpc;
import io.embank.v1.LookupRequest;
import io.embank.v1.LookupStreamRequest;
import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.grpc.protobuf.StatusProto;
import io.grpc.stub.StreamObserver;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;
import java.util.Base64;
import java.util.concurrent.TimeUnit;

/** The relay of grpc-java. __init__.py has the protocol. */
public final class Relay {
  public static void main(String[] arguments) throws IOException {
    var channel =
        Grpc.newChannelBuilder(arguments[0], InsecureChannelCredentials.create())
            .maxInboundMessageSize(Integer.MAX_VALUE)
            .build();
    var lines = new BufferedReader(new InputStreamReader(System.in));
    var base64 = Base64.getDecoder();
    for (String line; (line = lines.readLine()) != null; ) {
      var words = line.split(" ", -1);
      var stub =
          EmbeddingsGrpc.newStub(channel)
              .withDeadlineAfter(Long.parseLong(words[2]), TimeUnit.MILLISECONDS)
              .withCompression(words[3]);
      if (words[1].equals("Lookup")) {
        stub.lookup(LookupRequest.parseFrom(base64.decode(words[5])), new Printer<>(words[0]));
        continue;
      }
      var stream = stub.lookupStream(new Printer<>(words[0]));
      for (int at = 5; at < words.length; at++) {
        stream.onNext(LookupStreamRequest.parseFrom(base64.decode(words[at])));
      }
      if (words[4].equals("close")) {
        stream.onCompleted();
      }
    }
  }

  record Printer<M extends Message>(String number, StringBuilder replies)
      implements StreamObserver<M> {
    Printer(String number) {
      this(number, new StringBuilder());
    }

    public void onNext(M reply) {
      replies.append(' ').append(encode(reply.toByteArray()));
    }

    public void onCompleted() {
      print(0, "", ErrorInfo.getDefaultInstance());
    }

    public void onError(Throwable error) {
      var status = StatusProto.fromThrowable(error);
      var info = ErrorInfo.getDefaultInstance();
      try {
        for (var detail : status.getDetailsList()) {
          info = detail.unpack(ErrorInfo.class);
        }
      } catch (IOException malformed) {
        throw new UncheckedIOException(malformed);
      }
      // The message of the grpc-message trailer, as the other relays give.
      var message = io.grpc.Status.fromThrowable(error).getDescription();
      print(status.getCode(), String.valueOf(message), info);
    }

    void print(int code, String message, ErrorInfo info) {
      var text = encode(message.getBytes(StandardCharsets.UTF_8));
      var details = encode(info.toByteArray());
      System.out.println(number + " " + code + " " + text + " " + details + replies);
    }

    static String encode(byte[] bytes) {
      return Base64.getEncoder().encodeToString(bytes);
    }
  }
}
