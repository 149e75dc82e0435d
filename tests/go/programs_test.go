package tests

import (
	"bufio"
	"io"
	"maps"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"testing"

	"fleetgate.dev/tests/lab"
)

// program is a client from tests/clients, as the lines that it has printed describe it.
type program struct {
	process *lab.Process

	mutex        sync.Mutex
	objects      versions
	listed       int
	failures     []string
	acknowledged []int
}

func startPython(t *testing.T, kubeconfig, id, namespace string) *program {
	python := lab.Program(t, "tools/python/bin/python")
	return startProgram(t, exec.Command(python, lab.Repository("tests/clients/python.py"), kubeconfig, id, watched, namespace))
}

func startKubeRs(t *testing.T, kubeconfig, id, namespace string) *program {
	command := exec.Command(lab.Program(t, "debug/examples/kube-rs-client"), id, watched, namespace)
	command.Env = []string{"KUBECONFIG=" + kubeconfig}
	return startProgram(t, command)
}

func startProgram(t *testing.T, command *exec.Cmd) *program {
	output, input := io.Pipe()
	t.Cleanup(func() { _ = input.Close() })
	command.Stdout = input
	p := &program{objects: versions{}}
	go func() {
		for lines := bufio.NewScanner(output); lines.Scan(); {
			p.add(lines.Text())
		}
	}()
	p.process = lab.Start(t, command)
	return p
}

func (p *program) add(line string) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	switch words := strings.Fields(line); words[0] {
	case "list":
		p.listed++
		clear(p.objects)
	case "put":
		p.objects[words[1]] = words[2]
	case "delete":
		delete(p.objects, words[1])
	case "created":
		number, _ := strconv.Atoi(words[1])
		p.acknowledged = append(p.acknowledged, number)
	default:
		p.failures = append(p.failures, line)
	}
}

func (p *program) view() versions {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	return maps.Clone(p.objects)
}

func (p *program) lists() int {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	return p.listed
}

func (p *program) failed() []string {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	return p.failures
}

func (p *program) created() []int {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	return p.acknowledged
}

func (p *program) requireRunning() {
	p.process.RequireRunning()
}
