"""Serves a folder over SFTP on loopback: `python sftp_server.py FOLDER PORT PASSWORD`."""

import contextlib
import functools
import os
import socket
import sys

import paramiko


def answering_errors(method):
    @functools.wraps(method)
    def answer(*arguments):
        try:
            return method(*arguments)
        except OSError as error:
            return paramiko.SFTPServer.convert_errno(error.errno)

    return answer


class Files(paramiko.SFTPServerInterface):
    def __init__(self, login, folder):
        super().__init__(login)
        self.folder = folder

    def local(self, path):
        return self.folder + self.canonicalize(path)

    @answering_errors
    def stat(self, path):
        return paramiko.SFTPAttributes.from_stat(os.stat(self.local(path)))

    @answering_errors
    def mkdir(self, path, attributes):
        os.mkdir(self.local(path))
        return paramiko.SFTP_OK

    @answering_errors
    def open(self, path, flags, attributes):
        handle = paramiko.SFTPHandle(flags)
        descriptor = os.open(self.local(path), flags, 0o600)
        if flags & os.O_WRONLY:
            handle.writefile = os.fdopen(descriptor, "wb")
        else:
            handle.readfile = os.fdopen(descriptor, "rb")
        return handle


class Login(paramiko.ServerInterface):
    def __init__(self, password):
        self.password = password

    def check_auth_password(self, username, password):
        return paramiko.AUTH_SUCCESSFUL if password == self.password else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, channel):
        return paramiko.OPEN_SUCCEEDED


def serve(folder, port, password):
    host_key = paramiko.ECDSAKey.generate()
    with socket.create_server(("127.0.0.1", int(port))) as listener:
        while True:
            transport = paramiko.Transport(listener.accept()[0])
            transport.add_server_key(host_key)
            transport.set_subsystem_handler("sftp", paramiko.SFTPServer, Files, folder)
            with contextlib.suppress(paramiko.SSHException, EOFError, OSError):  # A check of the port.
                transport.start_server(server=Login(password))


if __name__ == "__main__":
    serve(*sys.argv[1:])
