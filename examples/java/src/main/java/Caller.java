import com.google.protobuf.ByteString;
import com.google.protobuf.InvalidProtocolBufferException;
import com.google.rpc.ErrorInfo;
import io.embank.v1.DType;
import io.embank.v1.EmbeddingsGrpc;
import io.embank.v1.Feature;
import io.embank.v1.LookupRequest;
import io.embank.v1.Output;
import io.embank.v1.Schema;
import io.embank.v1.Tensor;
import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.grpc.StatusRuntimeException;
import io.grpc.protobuf.StatusProto;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Arrays;
import java.util.concurrent.TimeUnit;

/**
 * Looks up one ranking request, with stubs that are generated from the .proto files alone.
 *
 * <pre>mvn -q compile && java -cp 'target/classes:target/dependency/*' Caller ADDRESS</pre>
 *
 * <p>The request reads the tables `movies` and `genres`, which `make demo` serves.
 */
public final class Caller {
  public static void main(String[] arguments) throws InvalidProtocolBufferException {
    if (arguments.length != 1) {
      System.err.println("usage: Caller ADDRESS");
      System.exit(1);
    }
    var channel =
        Grpc.newChannelBuilder(arguments[0], InsecureChannelCredentials.create())
            .maxInboundMessageSize(Integer.MAX_VALUE) // Replies often exceed the default, 4 MiB.
            .build();
    try {
      var stub = EmbeddingsGrpc.newBlockingStub(channel).withDeadlineAfter(10, TimeUnit.SECONDS);
      var reply = stub.lookup(request());
      System.out.println("version " + reply.getVersion());
      print("history", reply.getSequences(0).getValues());
      print("genres", reply.getPooled().getValues());
    } catch (StatusRuntimeException error) {
      System.err.println(reason(error) + ": " + error.getStatus().getDescription());
      System.exit(1);
    } finally {
      channel.shutdownNow();
    }
  }

  /** One history, which two candidates share, and the genres of each candidate. */
  static LookupRequest request() {
    var history =
        Feature.newBuilder()
            .setName("history")
            .setTable("movies")
            .setOutput(Output.OUTPUT_PADDED)
            .setMaxLength(3)
            .setShared(true);
    var genres = Feature.newBuilder().setName("genres").setOutput(Output.OUTPUT_MEAN);
    return LookupRequest.newBuilder()
        .setSchema(Schema.newBuilder().addFeatures(history).addFeatures(genres))
        .setBatchSize(2)
        // The bags, feature after feature: [31, 1029], and then [1] and [2, 3].
        .setIds(int64s(31, 1029, 1, 2, 3))
        .setLengths(int64s(2, 1, 2))
        .build();
  }

  static Tensor int64s(long... values) {
    var data = ByteBuffer.allocate(Long.BYTES * values.length).order(ByteOrder.LITTLE_ENDIAN);
    data.asLongBuffer().put(values);
    return Tensor.newBuilder()
        .setDtype(DType.D_TYPE_INT64)
        .setData(ByteString.copyFrom(data))
        .build();
  }

  static void print(String name, Tensor tensor) {
    var data = tensor.getData().asReadOnlyByteBuffer().order(ByteOrder.LITTLE_ENDIAN);
    var values = new float[data.remaining() / Float.BYTES];
    data.asFloatBuffer().get(values);
    System.out.println(name + " " + tensor.getShapeList() + " " + Arrays.toString(values));
  }

  /** An ErrorReason such as ID_NOT_FOUND, or the status code if gRPC itself failed. */
  static String reason(StatusRuntimeException error) throws InvalidProtocolBufferException {
    for (var detail : StatusProto.fromThrowable(error).getDetailsList()) {
      if (detail.is(ErrorInfo.class)) {
        return detail.unpack(ErrorInfo.class).getReason();
      }
    }
    return error.getStatus().getCode().name();
  }
}
