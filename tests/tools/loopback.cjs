// Preloaded into a Node.js server, so that it binds only to the loopback interface.
const { Server } = require("node:net");
const originalListen = Server.prototype.listen;
Server.prototype.listen = function (port, callback) {
  return originalListen.call(this, Number(port), "127.0.0.1", callback);
};
