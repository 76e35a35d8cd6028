version: v2
inputs:
  - directory: ../../proto
plugins:
  - local: [go, tool, protoc-gen-go]
    out: .
    opt: module=embank
  - local: [go, tool, protoc-gen-go-grpc]
    out: .
    opt: module=embank
