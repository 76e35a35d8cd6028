apiVersion: v2
name: embank
description: A gRPC server for quantized embedding tables, alone or as shards behind a router
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.27.0-0"
