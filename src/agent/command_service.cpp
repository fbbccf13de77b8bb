#include <map>

#include "agent/adopted_command.h"
#include "agent/dead_man_switch.h"
#include "agent/running_command.h"
#include "agent/services.h"

namespace hermitfs {
namespace {

class CommandService final : public Service {
 public:
  explicit CommandService(Agent& agent) : agent_(agent), watchdog_(agent.loop()) {
    agent.server().handle<msg::StartCommand>([this](msg::StartCommand request) -> Status {
      const uint64_t id = request.id;
      const auto command = std::make_shared<RunningCommand>(agent_, watchdog_, std::move(request),
                                                            [this, id] { commands_.erase(id); });
      if (!commands_.emplace(id, command).second)
        return Error{EEXIST, "the command's id is in use"};
      agent_.finish_requests([command] { command->start(); });
      return {};
    });
    agent.server().handle_later<msg::AdoptCommand>(
        [this](msg::AdoptCommand request, const Server::Respond<Done>& respond) {
          const uint64_t id = request.id;
          adopted_[id] =
              std::make_shared<AdoptedCommand>(agent_, id, [this, id] { adopted_.erase(id); });
          adopted_[id]->adopt(request.pid, watchdog_);
          agent_.finish_requests([respond] { respond(Done{}); });
        });
    route<msg::CommandInput>([](auto& to, auto& in) { to.add_input(std::move(in.data)); },
                             commands_);
    route<msg::GrantOutput>([](auto& to, auto& in) { to.grant_output(in.credit); }, commands_);
    route<msg::CloseOutput>([](auto& to, auto& in) { to.close_output(in.stream); }, commands_);
    route<msg::ResizeTerminal>([](auto& to, auto& in) { to.resize(in.size); }, commands_);
    route<msg::SignalCommand>([](auto& to, auto& in) { to.signal(in.number); }, commands_,
                              adopted_);
    route<msg::AbandonCommand>([](auto& to, auto&) { to.abandon(); }, commands_, adopted_);
    route<msg::ReleaseCommand>([](auto& to, auto&) { to.release(); }, adopted_);
  }

 private:
  // Hands a request to the command that it names, if that is still in one of `tables`.
  template <class Request, class Action, class... Tables>
  void route(Action action, Tables&... tables) {
    agent_.server().handle<Request>([action, &tables...](Request request) -> Status {
      const auto try_table = [&](const auto& table) {
        if (const auto found = table.find(request.id); found != table.end())
          action(*found->second, request);
      };
      (try_table(tables), ...);
      return {};
    });
  }

  Agent& agent_;
  Watchdog watchdog_;
  std::map<uint64_t, std::shared_ptr<RunningCommand>> commands_;
  std::map<uint64_t, std::shared_ptr<AdoptedCommand>> adopted_;
};

}  // namespace

std::unique_ptr<Service> make_command_service(Agent& agent) {
  return std::make_unique<CommandService>(agent);
}

}  // namespace hermitfs
