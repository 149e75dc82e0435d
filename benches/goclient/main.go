// Command goclient sends requests with Go's HTTP/2 client, which client-go is built on. It prints each
// request's latency in microseconds, and fails if any request does.
package main

import (
	"bufio"
	"crypto/tls"
	"crypto/x509"
	"flag"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"
)

var (
	ca          = flag.String("ca", "", "the file of the server's CA")
	requests    = flag.Int("requests", 1, "how many requests to send")
	connections = flag.Int("connections", 1, "how many connections to open")
	streams     = flag.Int("streams", 1, "the most requests at once on each connection")
	write       = flag.Bool("write", false, "send PUTs of 2 KiB in place of GETs")
	rate        = flag.Float64("rate", 0, "requests a second, at random times; 0 sends as fast as possible")
)

var written = strings.Repeat("x", 2<<10)

func main() {
	flag.Parse()
	pem, err := os.ReadFile(*ca)
	if err != nil {
		log.Fatal(err)
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(pem)

	latencies := make([]time.Duration, *requests)
	due := make(chan int)
	var workers sync.WaitGroup
	for range *connections {
		transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: true}
		// One request first, or each stream would dial a connection of its own.
		send(transport, flag.Arg(0))
		for range *streams {
			workers.Go(func() {
				for index := range due {
					latencies[index] = send(transport, flag.Arg(index%flag.NArg()))
				}
			})
		}
	}
	next := time.Now()
	for index := range latencies {
		if *rate > 0 {
			next = next.Add(time.Duration(rand.ExpFloat64() / *rate * float64(time.Second)))
			time.Sleep(time.Until(next))
		}
		due <- index
	}
	close(due)
	workers.Wait()

	output := bufio.NewWriter(os.Stdout)
	for _, latency := range latencies {
		fmt.Fprintln(output, latency.Microseconds())
	}
	if err := output.Flush(); err != nil {
		log.Fatal(err)
	}
}

func send(transport *http.Transport, url string) time.Duration {
	method, body := http.MethodGet, io.Reader(nil)
	if *write {
		method, body = http.MethodPut, strings.NewReader(written)
	}
	request, err := http.NewRequest(method, url, body)
	if err != nil {
		log.Fatal(err)
	}
	request.Header.Set("Authorization", "Bearer "+os.Getenv("TOKEN"))
	request.Header.Set("Accept", "application/json, */*")
	began := time.Now()
	reply, err := transport.RoundTrip(request)
	if err != nil {
		log.Fatal(err)
	}
	defer reply.Body.Close()
	if _, err := io.Copy(io.Discard, reply.Body); err != nil || reply.StatusCode != http.StatusOK {
		log.Fatalf("%s: %s, %v", url, reply.Status, err)
	}
	return time.Since(began)
}
