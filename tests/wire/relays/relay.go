// The relay of grpc-go. __init__.py has the protocol.
package main

import (
	"bufio"
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"math"
	"os"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	_ "google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "embank/v1"
)

var encode = base64.StdEncoding.EncodeToString

func main() {
	plainText := grpc.WithTransportCredentials(insecure.NewCredentials())
	client := pb.NewEmbeddingsClient(must(grpc.NewClient(os.Args[1], plainText)))
	lines := bufio.NewScanner(os.Stdin)
	lines.Buffer(nil, math.MaxInt32)
	for lines.Scan() {
		words := strings.Split(lines.Text(), " ")
		go func() {
			replies, err := call(client, words)
			outcome, info := status.Convert(err), ""
			for _, detail := range outcome.Details() {
				info = encode(must(proto.Marshal(detail.(*errdetails.ErrorInfo))))
			}
			code, message := fmt.Sprint(int(outcome.Code())), encode([]byte(outcome.Message()))
			fmt.Println(strings.Join(append([]string{words[0], code, message, info}, replies...), " "))
		}()
	}
}

func call(client pb.EmbeddingsClient, words []string) (replies []string, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), must(time.ParseDuration(words[2]+"ms")))
	defer cancel()
	options := []grpc.CallOption{grpc.MaxCallRecvMsgSize(math.MaxInt32), grpc.UseCompressor(words[3])}
	if words[1] == "Lookup" {
		reply, err := client.Lookup(ctx, parse(words[5], &pb.LookupRequest{}), options...)
		if err != nil {
			return nil, err
		}
		return []string{encode(must(proto.Marshal(reply)))}, nil
	}
	stream, err := client.LookupStream(ctx, options...)
	if err != nil {
		return nil, err
	}
	go func() { // Recv reports whatever goes wrong here.
		for _, word := range words[5:] {
			stream.Send(parse(word, &pb.LookupStreamRequest{}))
		}
		if words[4] == "close" {
			stream.CloseSend()
		}
	}()
	for {
		reply, err := stream.Recv()
		if err == io.EOF {
			return replies, nil
		} else if err != nil {
			return replies, err
		}
		replies = append(replies, encode(must(proto.Marshal(reply))))
	}
}

func parse[M proto.Message](word string, message M) M {
	return must(message, proto.Unmarshal(must(base64.StdEncoding.DecodeString(word)), message))
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
