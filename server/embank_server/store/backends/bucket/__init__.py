"""A store in an S3 bucket, which has neither locks nor renames."""
