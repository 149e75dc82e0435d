package direct

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/watch"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/client-go/tools/remotecommand"

	"fleetgate.dev/tests/lab"
)

const (
	// listed leaves out the pod that runs.
	listed      = "shard"
	queriedPath = "/api/v1/pods?labelSelector=shard%3Ds7"
	pageSize    = 370
	writeSize   = 2_900_000
)

// works are also in python.py, under the same names.
var works = []struct {
	name string
	run  func(*goClient, *testing.B)
}{
	{"get", (*goClient).get},
	{"list", func(c *goClient, b *testing.B) { c.list(b, 0) }},
	{"paged-list", func(c *goClient, b *testing.B) { c.list(b, pageSize) }},
	{"streaming-list", (*goClient).streamFromTheNewest},
	{"streaming-list-1.34", (*goClient).stream},
	{"watch-events", (*goClient).watchEvents},
	{"apply", (*goClient).apply},
	{"write", (*goClient).write},
	{"logs", func(c *goClient, b *testing.B) { c.logs(b, c.size, true) }},
	{"bulk", func(c *goClient, b *testing.B) { c.logs(b, bulkSize, false) }},
	{"cp-from", func(c *goClient, b *testing.B) { c.exec(b, "send", nil, c.size) }},
	{"cp-to", func(c *goClient, b *testing.B) { c.exec(b, "take", bytes.NewReader(make([]byte, c.size)), 1) }},
	{"port-forward", (*goClient).portForward},
	{"fleet-query", (*goClient).queryFleet},
}

var streamingList = metav1.ListOptions{
	SendInitialEvents: new(true), AllowWatchBookmarks: true, ResourceVersionMatch: metav1.ResourceVersionMatchNotOlderThan,
}

type goClient struct {
	way
	typed          typedcorev1.CoreV1Interface
	dynamic, fresh dynamic.Interface
	text           string
}

// counter is a writer that keeps only the number of bytes.
type counter int

func (c *counter) Write(bytes []byte) (int, error) {
	*c += counter(len(bytes))
	return len(bytes), nil
}

func newGoClient(_ *testing.B, way way) client {
	c := &goClient{
		way:     way,
		typed:   kubernetes.NewForConfigOrDie(way.core).CoreV1(),
		dynamic: dynamic.NewForConfigOrDie(way.core),
		fresh:   dynamic.NewForConfigOrDie(way.newest),
		text:    lab.Noise(writeSize),
	}
	return func(b *testing.B, name string) time.Duration {
		began := time.Now()
		for _, work := range works {
			if work.name == name {
				work.run(c, b)
			}
		}
		return time.Since(began)
	}
}

func (c *goClient) get(b *testing.B) {
	_, err := c.typed.Pods("default").Get(b.Context(), "checkout-7", metav1.GetOptions{})
	require.NoError(b, err)
}

func (c *goClient) list(b *testing.B, limit int64) {
	for count, options := 0, (metav1.ListOptions{LabelSelector: listed, Limit: limit}); count < pods; {
		page, err := c.typed.Pods("default").List(b.Context(), options)
		require.NoError(b, err)
		count, options.Continue = count+len(page.Items), page.Continue
	}
}

func (c *goClient) streamFromTheNewest(b *testing.B) {
	stream, err := c.fresh.Resource(podCopies).Watch(b.Context(), streamingList)
	receive(b, stream, err, pods+1, watch.Bookmark)
}

func (c *goClient) stream(b *testing.B) {
	options := streamingList
	options.LabelSelector = "shard in (s1,s2,s3,s4)"
	stream, err := c.typed.Pods("default").Watch(b.Context(), options)
	receive(b, stream, err, 4*pods/shards+1, watch.Bookmark)
}

func (c *goClient) watchEvents(b *testing.B) {
	stream, err := c.typed.ConfigMaps("default").Watch(b.Context(), metav1.ListOptions{ResourceVersion: c.eventsAfter})
	receive(b, stream, err, events, watch.Modified)
}

func receive(b *testing.B, stream watch.Interface, err error, count int, last watch.EventType) {
	require.NoError(b, err)
	defer stream.Stop()
	for range count - 1 {
		<-stream.ResultChan()
	}
	require.Equal(b, last, (<-stream.ResultChan()).Type)
}

func (c *goClient) apply(b *testing.B) {
	template := corev1apply.ServiceAccount("applied", "default").WithAnnotations(map[string]string{"text": lab.Noise(3000)})
	_, err := c.typed.ServiceAccounts("default").Apply(b.Context(), template, metav1.ApplyOptions{FieldManager: "lab", Force: true})
	require.NoError(b, err)
}

// write is a dry run, since etcd takes no more than 1.5 MB.
func (c *goClient) write(b *testing.B) {
	object := &unstructured.Unstructured{Object: map[string]any{"apiVersion": "lab.test/v1", "kind": "PodCopy", "text": c.text}}
	object.SetName("large")
	_, err := c.dynamic.Resource(podCopies).Namespace("default").Create(b.Context(), object, metav1.CreateOptions{DryRun: []string{"All"}})
	require.NoError(b, err)
}

func (c *goClient) logs(b *testing.B, size int, follow bool) {
	options := &corev1.PodLogOptions{LimitBytes: new(int64(size)), Follow: follow}
	log, err := c.typed.Pods("default").GetLogs("running", options).Stream(b.Context())
	require.NoError(b, err)
	defer log.Close()
	_, err = io.CopyN(io.Discard, log, int64(size))
	require.NoError(b, err)
}

func (c *goClient) session(subresource string) *rest.Request {
	return c.typed.RESTClient().Get().Namespace("default").Resource("pods").Name("running").SubResource(subresource)
}

func (c *goClient) exec(b *testing.B, command string, input io.Reader, wanted int) {
	options := &corev1.PodExecOptions{Command: []string{command, fmt.Sprint(c.size)}, Stdin: input != nil, Stdout: true}
	url := c.session("exec").VersionedParams(options, scheme.ParameterCodec).URL()
	executor, err := remotecommand.NewWebSocketExecutor(c.core, http.MethodGet, url.String())
	require.NoError(b, err)
	var output counter
	require.NoError(b, executor.StreamWithContext(b.Context(), remotecommand.StreamOptions{Stdin: input, Stdout: &output}))
	require.EqualValues(b, wanted, output)
}

func (c *goClient) portForward(b *testing.B) {
	dialer, err := portforward.NewSPDYOverWebsocketDialer(c.session("portforward").URL(), c.core)
	require.NoError(b, err)
	stop, ready := make(chan struct{}), make(chan struct{})
	defer close(stop)
	forwarder, err := portforward.NewOnAddresses(dialer, []string{"127.0.0.1"}, []string{":80"}, stop, ready, nil, nil)
	require.NoError(b, err)
	failure := make(chan error, 1)
	go func() { failure <- forwarder.ForwardPorts() }()
	select {
	case <-ready:
	case err := <-failure:
		b.Fatal(err)
	}
	ports, err := forwarder.GetPorts()
	require.NoError(b, err)
	connection, err := net.Dial("tcp", fmt.Sprint("127.0.0.1:", ports[0].Local))
	require.NoError(b, err)
	defer connection.Close()
	fmt.Fprintln(connection, c.size)
	_, err = io.CopyN(io.Discard, connection, int64(c.size))
	require.NoError(b, err)
}

func (c *goClient) queryFleet(b *testing.B) {
	read := func(config *rest.Config, url string, wanted int) {
		client, err := rest.HTTPClientFor(config)
		assert.NoError(b, err)
		reply, err := client.Get(url)
		if !assert.NoError(b, err) {
			return
		}
		defer reply.Body.Close()
		found := 0
		for lines := json.NewDecoder(reply.Body); lines.More(); {
			var line struct {
				Items  []struct{}
				Result struct{ Items []struct{} }
			}
			if !assert.NoError(b, lines.Decode(&line)) {
				return
			}
			found += len(line.Items) + len(line.Result.Items)
		}
		assert.Equal(b, wanted, found)
	}
	if c.query != "" {
		read(c.core, c.query, queried*pods/shards)
	}
	var reads sync.WaitGroup
	for _, member := range c.members {
		reads.Go(func() { read(member, member.Host+queriedPath, pods/shards) })
	}
	reads.Wait()
}
