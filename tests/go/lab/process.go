// Package lab starts real servers on loopback: etcd, API servers and the fleetgate binary, with
// links between them that a test can cut. Everything that it starts ends with its test.
package lab

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// Process is a child whose output is shown if its test fails.
type Process struct {
	t       testing.TB
	command *exec.Cmd
	log     string
	exited  chan struct{}
}

// Start runs the command. Its standard error goes to the log, and so does its standard output
// unless the caller has taken that.
func Start(t testing.TB, command *exec.Cmd) *Process {
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	require.NoError(t, err)
	defer log.Close()
	command.Stderr = log
	if command.Stdout == nil {
		command.Stdout = log
	}
	// A test that times out runs no clean-up.
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	require.NoError(t, command.Start())

	process := &Process{t: t, command: command, log: log.Name(), exited: make(chan struct{})}
	go func() {
		_ = command.Wait()
		close(process.exited)
	}()
	t.Cleanup(func() {
		process.Kill()
		if t.Failed() {
			t.Logf("%s wrote:\n%s", filepath.Base(command.Path), process.lastLines())
		}
	})
	return process
}

func (p *Process) Kill() {
	_ = p.command.Process.Kill()
	<-p.exited
}

// Terminate sends SIGTERM, and requires a clean exit.
func (p *Process) Terminate() {
	require.NoError(p.t, p.command.Process.Signal(syscall.SIGTERM))
	<-p.exited
	require.Zero(p.t, p.command.ProcessState.ExitCode())
}

func (p *Process) RequireRunning() {
	select {
	case <-p.exited:
		p.t.Fatalf("%s has ended: %s", p.command.Path, p.command.ProcessState)
	default:
	}
}

func (p *Process) Log() string {
	log, err := os.ReadFile(p.log)
	require.NoError(p.t, err)
	return string(log)
}

func (p *Process) lastLines() []byte {
	lines := bytes.SplitAfter([]byte(p.Log()), []byte("\n"))
	return bytes.Join(lines[max(0, len(lines)-12):], nil)
}

// Repository returns the path of a file in this repository.
func Repository(path string) string {
	_, thisFile, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(thisFile), "../../..", path)
}

// Program returns the path of a program under target/, where `make test-go` has put it.
func Program(t testing.TB, path string) string {
	candidates := []string{Repository("target/" + path)}
	if target := os.Getenv("CARGO_TARGET_DIR"); target != "" {
		candidates = append([]string{filepath.Join(target, path)}, candidates...)
	}
	for _, candidate := range candidates {
		if _, err := os.Stat(candidate); err == nil {
			return candidate
		}
	}
	t.Fatalf("target/%s is missing; run `make test-go`", path)
	return ""
}

// WriteFile puts the content in a new file, and returns its path.
func WriteFile(t testing.TB, name string, content []byte) string {
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, content, 0o600))
	return path
}

var portsTaken atomic.Int32

// FreeAddress returns a loopback address below the ephemeral range, so that no outgoing connection
// takes its port while a server restarts.
func FreeAddress(t testing.TB) string {
	const first, count = 10_000, 10_000
	for range count {
		port := first + (os.Getpid()*100+int(portsTaken.Add(1)))%count
		address := fmt.Sprintf("127.0.0.1:%d", port)
		if listener, err := net.Listen("tcp", address); err == nil {
			require.NoError(t, listener.Close())
			return address
		}
	}
	t.Fatal("no port is free")
	return ""
}
