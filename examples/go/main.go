// Looks up one ranking request, with stubs that are generated from the .proto files alone.
//
//	go generate && go run . ADDRESS
//
// Generating needs buf, which `make test` installs in .venv/bin. The request reads the tables
// `movies` and `genres`, which `make demo` serves.
package main

//go:generate buf generate

import (
	"context"
	"encoding/binary"
	"fmt"
	"log"
	"math"
	"os"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "embank/v1"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 2 {
		log.Fatal("usage: go run . ADDRESS")
	}
	// Replies often exceed gRPC's default limit of 4 MiB.
	largeReplies := grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32))
	plainText := grpc.WithTransportCredentials(insecure.NewCredentials())
	connection, err := grpc.NewClient(os.Args[1], plainText, largeReplies)
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()

	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	reply, err := pb.NewEmbeddingsClient(connection).Lookup(ctx, request())
	if err != nil {
		log.Fatalf("%s: %s", reason(err), status.Convert(err).Message())
	}
	history := reply.Sequences[0].GetValues()
	fmt.Println("version", reply.Version)
	fmt.Println("history", history.Shape, float32s(history))
	fmt.Println("genres", reply.Pooled.Values.Shape, float32s(reply.Pooled.Values))
}

// request has one history, which two candidates share, and the genres of each candidate.
func request() *pb.LookupRequest {
	history := &pb.Feature{
		Name:      "history",
		Table:     "movies",
		Output:    pb.Output_OUTPUT_PADDED,
		MaxLength: proto.Uint32(3),
		Shared:    true,
	}
	genres := &pb.Feature{Name: "genres", Output: pb.Output_OUTPUT_MEAN}
	return &pb.LookupRequest{
		Schema:    &pb.Schema{Features: []*pb.Feature{history, genres}},
		BatchSize: 2,
		// The bags, feature after feature: [31 1029], and then [1] and [2 3].
		Ids:     int64s(31, 1029, 1, 2, 3),
		Lengths: int64s(2, 1, 2),
	}
}

func int64s(values ...int64) *pb.Tensor {
	data := make([]byte, 8*len(values))
	for i, value := range values {
		binary.LittleEndian.PutUint64(data[8*i:], uint64(value))
	}
	return &pb.Tensor{Dtype: pb.DType_D_TYPE_INT64, Data: data}
}

func float32s(tensor *pb.Tensor) []float32 {
	values := make([]float32, len(tensor.Data)/4)
	for i := range values {
		values[i] = math.Float32frombits(binary.LittleEndian.Uint32(tensor.Data[4*i:]))
	}
	return values
}

// reason is an ErrorReason such as ID_NOT_FOUND, or the status code if gRPC itself failed.
func reason(err error) string {
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok {
			return info.Reason
		}
	}
	return status.Code(err).String()
}
