"""Reading requests and writing replies in place, in protobuf's wire format."""
