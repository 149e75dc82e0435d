package lab

import (
	"bytes"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Distance describes a link that has no loss, and so no congestion control.
type Distance struct {
	RoundTrip time.Duration
	Megabits  float64
}

// FarLink is a TCP relay that makes a server seem far away. It buffers up to 256 MiB for each
// connection, and all its connections share one queue.
type FarLink struct {
	Address   string
	out, back direction
}

type direction struct {
	Distance
	mutex  sync.Mutex
	freeAt time.Time
	bytes  atomic.Int64
}

type packet struct {
	arrival time.Time
	bytes   []byte
}

func NewFarLink(t testing.TB, target string, distance Distance) *FarLink {
	listener, err := net.Listen("tcp", FreeAddress(t))
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	link := &FarLink{Address: listener.Addr().String()}
	link.out.Distance, link.back.Distance = distance, distance
	go func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			go link.connect(near, target)
		}
	}()
	return link
}

// ReplyBytes returns how many bytes the server has sent.
func (l *FarLink) ReplyBytes() int64 {
	return l.back.bytes.Load()
}

func (l *FarLink) connect(near net.Conn, target string) {
	defer near.Close()
	// TCP's own handshake takes a round trip.
	time.Sleep(l.out.RoundTrip)
	far, err := net.Dial("tcp", target)
	if err != nil {
		return
	}
	defer far.Close()
	var both sync.WaitGroup
	both.Go(func() { l.out.carry(near, far) })
	both.Go(func() { l.back.carry(far, near) })
	both.Wait()
}

func (d *direction) carry(from, to net.Conn) {
	queue := make(chan packet, 4096)
	go func() {
		defer close(queue)
		// A read is delivered whole, so it is kept to about a millisecond of the link.
		buffer := make([]byte, min(64<<10, max(1500, int(d.Megabits*125))))
		for {
			count, err := from.Read(buffer)
			if err != nil {
				return
			}
			queue <- packet{d.arrival(count), bytes.Clone(buffer[:count])}
		}
	}()
	for next := range queue {
		time.Sleep(time.Until(next.arrival))
		if _, err := to.Write(next.bytes); err != nil {
			_ = from.Close()
		}
	}
	_ = to.(*net.TCPConn).CloseWrite()
}

func (d *direction) arrival(count int) time.Time {
	d.bytes.Add(int64(count))
	d.mutex.Lock()
	defer d.mutex.Unlock()
	if now := time.Now(); d.freeAt.Before(now) {
		d.freeAt = now
	}
	d.freeAt = d.freeAt.Add(time.Duration(8e3 * float64(count) / d.Megabits))
	return d.freeAt.Add(d.RoundTrip / 2)
}
