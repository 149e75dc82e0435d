package direct

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/cri-streaming/pkg/streaming/portforward"
	"k8s.io/cri-streaming/pkg/streaming/remotecommand"

	"fleetgate.dev/tests/lab"
)

const patience = time.Minute

// kubelet is a stand-in on Kubernetes's own streaming library. Its pod, default/running, sends and
// takes as many bytes as it is told to, and those do not compress.
type kubelet struct{ noise []byte }

func startKubelet(b *testing.B, cluster *lab.Server) {
	k := kubelet{noise: make([]byte, bulkSize)}
	_, _ = rand.Read(k.noise)
	routes := http.NewServeMux()
	routes.HandleFunc("/containerLogs/", func(w http.ResponseWriter, r *http.Request) {
		size, _ := strconv.Atoi(r.FormValue("limitBytes"))
		_ = k.send(w, size)
	})
	routes.HandleFunc("/exec/", func(w http.ResponseWriter, r *http.Request) {
		if options, err := remotecommand.NewOptions(r); err == nil {
			remotecommand.ServeExec(w, r, k, "", "", "", r.URL.Query()["command"], options, patience, patience,
				remotecommand.SupportedStreamingProtocols)
		}
	})
	routes.HandleFunc("/portForward/", func(w http.ResponseWriter, r *http.Request) {
		if options, err := portforward.NewV4Options(r); err == nil {
			portforward.ServePortForward(w, r, k, "", "", options, patience, patience, portforward.SupportedProtocols)
		}
	})
	server := httptest.NewTLSServer(routes)
	b.Cleanup(server.Close)

	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "stand-in"}}
	node.Status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: "127.0.0.1"}}
	node.Status.DaemonEndpoints.KubeletEndpoint.Port = int32(server.Listener.Addr().(*net.TCPAddr).Port)
	_, err := cluster.Typed.CoreV1().Nodes().Create(b.Context(), node, metav1.CreateOptions{})
	require.NoError(b, err)
	cluster.Apply(`{apiVersion: v1, kind: Pod, metadata: {name: running, namespace: default},
		spec: {nodeName: stand-in, containers: [{name: main, image: none}]}}`)
}

// ExecInContainer knows the commands `send SIZE` and `take SIZE`. The second answers with one byte.
func (k kubelet) ExecInContainer(_ context.Context, _, _, _ string, command []string, in io.Reader, out, _ io.WriteCloser,
	_ bool, _ <-chan remotecommand.TerminalSize, _ time.Duration) error {
	size, err := strconv.Atoi(command[1])
	if err == nil && command[0] == "take" {
		_, err = io.CopyN(io.Discard, in, int64(size))
		size = 1
	}
	if err != nil {
		return err
	}
	return k.send(out, size)
}

// PortForward reads a line with a size, and sends that much.
func (k kubelet) PortForward(_ context.Context, _, _ string, _ int32, stream io.ReadWriteCloser) error {
	var size int
	if _, err := fmt.Fscanln(stream, &size); err != nil {
		return err
	}
	return k.send(stream, size)
}

// send writes in the pieces that a container runtime does.
func (k kubelet) send(to io.Writer, size int) (err error) {
	const piece = 32 << 10
	for at := 0; at < size && err == nil; at += piece {
		_, err = to.Write(k.noise[at:min(size, at+piece)])
	}
	return err
}
