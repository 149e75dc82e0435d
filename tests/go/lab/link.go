package lab

import (
	"io"
	"maps"
	"math"
	"net"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/client-go/rest"
)

// Link is a TCP relay. It stands for the network in front of an API server, which can stall and be
// cut, or for the Service in front of the proxy's replicas.
type Link struct {
	Address string
	t       testing.TB

	mutex       sync.Mutex
	changed     *sync.Cond
	listener    net.Listener
	targets     []string
	accepted    int
	connections map[int]*connection
	// allowance is how many more bytes of replies may pass.
	allowance int
}

type connection struct {
	client, server *net.TCPConn
	isCut          bool
}

func NewLink(t testing.TB, target string) *Link {
	link := &Link{Address: FreeAddress(t), t: t, connections: map[int]*connection{}, allowance: math.MaxInt}
	link.changed = sync.NewCond(&link.mutex)
	link.Route(target)
	t.Cleanup(link.Cut)
	return link
}

// Via returns the configuration with this link in place of its server.
func (l *Link) Via(config *rest.Config) *rest.Config {
	config = rest.CopyConfig(config)
	config.Host = "https://" + l.Address
	return config
}

// Route spreads new connections over the targets, and leaves open ones alone. With no target they
// are refused, as by a Service with no endpoints.
func (l *Link) Route(targets ...string) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if len(targets) == 0 {
		l.stopListening()
		return
	}
	l.targets = targets
	l.listen()
}

// StallAfter lets this many more bytes of replies pass. Requests still reach the server.
func (l *Link) StallAfter(bytes int) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.allowance = bytes
}

func (l *Link) IsStalled() bool {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	return l.allowance == 0
}

// Cut resets every connection, and refuses new ones.
func (l *Link) Cut() {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.stopListening()
	for _, connection := range l.connections {
		connection.isCut = true
		_ = connection.client.SetLinger(0)
		connection.close()
	}
	l.changed.Broadcast()
}

// Restore ends a stall or a cut.
func (l *Link) Restore() {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.allowance = math.MaxInt
	l.changed.Broadcast()
	l.listen()
}

// Connections returns the numbers of the open connections.
func (l *Link) Connections() []int {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	return slices.Collect(maps.Keys(l.connections))
}

func (l *Link) listen() {
	if l.listener != nil {
		return
	}
	listener, err := net.Listen("tcp", l.Address)
	require.NoError(l.t, err)
	l.listener = listener
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			l.connect(client.(*net.TCPConn))
		}
	}()
}

func (l *Link) stopListening() {
	if l.listener != nil {
		_ = l.listener.Close()
		l.listener = nil
	}
}

func (l *Link) connect(client *net.TCPConn) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.accepted++
	number := l.accepted
	server, err := net.Dial("tcp", l.targets[number%len(l.targets)])
	if err != nil {
		_ = client.Close()
		return
	}
	pair := &connection{client: client, server: server.(*net.TCPConn)}
	// The link may have been cut since this connection was accepted.
	if l.listener == nil {
		pair.close()
		return
	}
	l.connections[number] = pair
	go func() {
		_, _ = io.Copy(pair.server, pair.client)
		_ = pair.server.CloseWrite()
	}()
	go func() {
		l.copyReplies(pair)
		pair.close()
		l.mutex.Lock()
		defer l.mutex.Unlock()
		delete(l.connections, number)
	}()
}

func (l *Link) copyReplies(pair *connection) {
	buffer := make([]byte, 32<<10)
	for {
		count, err := pair.server.Read(buffer)
		if err != nil {
			return
		}
		for rest := buffer[:count]; len(rest) > 0; {
			allowed := l.waitForAllowance(pair, len(rest))
			if _, err := pair.client.Write(rest[:allowed]); err != nil {
				return
			}
			rest = rest[allowed:]
		}
	}
}

// waitForAllowance returns how many of the wanted bytes may pass, which is none after a cut.
func (l *Link) waitForAllowance(pair *connection, wanted int) int {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	for l.allowance == 0 && !pair.isCut {
		l.changed.Wait()
	}
	if pair.isCut {
		return 0
	}
	allowed := min(wanted, l.allowance)
	l.allowance -= allowed
	return allowed
}

func (c *connection) close() {
	_ = c.client.Close()
	_ = c.server.Close()
}
