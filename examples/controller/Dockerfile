# Build the program first: CGO_ENABLED=0 go build -o controller .
FROM scratch
COPY controller /controller
ENTRYPOINT ["/controller"]
